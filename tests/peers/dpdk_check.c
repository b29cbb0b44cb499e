// Lets DPDK's own mlx5 data path judge the software card: dpdk_check EAL_OPTION... -- QUEUES [MAC]
//
// It sends bursts of UDP frames and checks each as it arrives on the first port: its bytes, its order
// within its flow, its checksum verdicts, its mark, its RSS hash and its queue, and at the end the
// rules' counters. With two ports the second one sends. With one, MAC is a peer at 192.0.2.2 that
// echoes UDP ports 9000 and 9001. The device arguments choose the routines, whose names it prints.
//: cc -I=/usr/include/dpdk -I=/usr/include/x86_64-linux-gnu/dpdk -include rte_config.h -march=corei7
//: cc -rdynamic -lrte_eal -lrte_ethdev -lrte_mbuf -lrte_mempool -lrte_net

#define _GNU_SOURCE
#include <dlfcn.h>
#include <infiniband/mlx5dv.h>
#include <rte_ethdev.h>
#include <rte_flow.h>
#include <rte_thash.h>

#include "check.h"

#define DPDK(call)                                                  \
    do {                                                            \
        int outcome = (call);                                       \
        CHECK(outcome >= 0, "%s: %s", #call, rte_strerror(-outcome)); \
    } while (0)

enum {
    RECEIVER = 0,
    MAX_QUEUES = 4,
    DESCRIPTORS = 1024,
    LONGEST_BURST = 70,
    // Enough frames to lap every ring.
    FRAMES = 2500,
    FLOWS = 32,
    RULES = 2,
    FIRST_SERVICE_PORT = 9000,
    FIRST_FLOW_PORT = 20000,
    FIRST_MARK = 0x1234,
};
static const uint32_t OUR_IP = RTE_IPV4(192, 0, 2, 1), PEER_IP = RTE_IPV4(192, 0, 2, 2);
static const uint16_t LENS[] = {60, 64, 65, 100, 128, 129, 256, 600, 1514};
// Around the eight mini-CQEs of a slot, and past the longest session.
static const uint16_t BURSTS[] = {1, 2, 3, 8, 9, 16, 17, 32, 50, LONGEST_BURST};

struct __attribute__((packed, aligned(2))) frame {
    struct rte_ether_hdr ethernet;
    struct rte_ipv4_hdr ip;
    struct rte_udp_hdr udp;
    uint32_t number;
    unsigned char payload[];
};

static _Alignas(4) uint8_t key[40];
static struct rte_mempool *pool;
static unsigned queues;
static int echoed;
static struct rte_ether_addr our_mac, peer_mac;

// What went out, and what has come in.
static struct {
    uint16_t len, flow;
} sent[FRAMES + LONGEST_BURST];
static unsigned sent_count, received_count, next_in_flow[FLOWS], in_queue[MAX_QUEUES], right_hashes;
static struct {
    struct rte_flow *handle;
    uint64_t frames, bytes;
} rules[RULES];

// DPDK does not say whether CQEs came compressed, so we note its CQs as it asks libmlx5 for them.
static struct mlx5dv_cq cqs[32];
static unsigned cq_count;

int mlx5dv_init_obj(struct mlx5dv_obj *object, uint64_t kinds) {
    int (*real)(struct mlx5dv_obj *, uint64_t) = dlsym(dlopen("libmlx5.so.1", RTLD_NOW), "mlx5dv_init_obj");
    int error = real(object, kinds);
    if (!error && kinds == MLX5DV_OBJ_CQ && cq_count < COUNT_OF(cqs))
        cqs[cq_count++] = *object->cq.out;
    return error;
}

// DPDK overwrites the last byte of each slot of a session that it has read.
static int a_session_waits(void) {
    enum { TITLE = MLX5_CQE_RESP_SEND << 4 | 0x0c, OWNER_AND_SOLICITED = 3 };
    for (struct mlx5dv_cq *cq = cqs; cq < cqs + cq_count; cq++)
        for (size_t slot = 1; slot <= cq->cqe_cnt; slot++)
            if ((((volatile uint8_t *)cq->buf)[slot * cq->cqe_size - 1] & ~OWNER_AND_SOLICITED) == TITLE)
                return 1;
    return 0;
}

static void start_port(uint16_t port, unsigned receive_queues) {
    struct rte_eth_conf config = {.rxmode.offloads = RTE_ETH_RX_OFFLOAD_CHECKSUM | RTE_ETH_RX_OFFLOAD_RSS_HASH,
                                  .rxmode.mq_mode = RTE_ETH_MQ_RX_RSS,
                                  .rx_adv_conf.rss_conf.rss_hf = RTE_ETH_RSS_NONFRAG_IPV4_UDP};
    // Only what our rules match leaves the kernel's netdev.
    DPDK(rte_flow_isolate(port, 1, NULL));
    DPDK(rte_eth_dev_configure(port, receive_queues, 1, &config));
    for (unsigned queue = 0; queue < receive_queues; queue++)
        DPDK(rte_eth_rx_queue_setup(port, queue, DESCRIPTORS, 0, NULL, pool));
    DPDK(rte_eth_tx_queue_setup(port, 0, 256, 0, NULL));
    DPDK(rte_eth_dev_start(port));
}

static struct rte_flow *add_rule(unsigned rule) {
    static const uint16_t ALL[MAX_QUEUES] = {0, 1, 2, 3};
    struct rte_flow_item_udp port = {.hdr.src_port = rte_cpu_to_be_16(FIRST_SERVICE_PORT + rule)};
    struct rte_flow_item_udp port_mask = {.hdr.src_port = 0xffff};
    struct rte_flow_item items[] = {
        {.type = RTE_FLOW_ITEM_TYPE_ETH},
        {.type = RTE_FLOW_ITEM_TYPE_IPV4},
        {.type = RTE_FLOW_ITEM_TYPE_UDP, .spec = &port, .mask = &port_mask},
        {.type = RTE_FLOW_ITEM_TYPE_END},
    };
    struct rte_flow_action_rss rss = {
        .types = RTE_ETH_RSS_NONFRAG_IPV4_UDP, .key = key, .key_len = sizeof key, .queue = ALL, .queue_num = queues};
    struct rte_flow_action actions[] = {
        {RTE_FLOW_ACTION_TYPE_MARK, &(struct rte_flow_action_mark){FIRST_MARK + rule}},
        {RTE_FLOW_ACTION_TYPE_COUNT, &(struct rte_flow_action_count){0}},
        {RTE_FLOW_ACTION_TYPE_RSS, &rss},
        {RTE_FLOW_ACTION_TYPE_END, NULL},
    };
    struct rte_flow_error error = {0};
    struct rte_flow *handle = rte_flow_create(RECEIVER, &(struct rte_flow_attr){.ingress = 1}, items, actions, &error);
    CHECK(handle, "%s", error.message ? error.message : "no reason");
    return handle;
}

// A frame as the receiver should see it, or else as the echoing peer should.
static void build(struct frame *frame, unsigned number, int inbound) {
    unsigned len = sent[number].len, flow = sent[number].flow;
    rte_be16_t service = rte_cpu_to_be_16(FIRST_SERVICE_PORT + flow % RULES);
    rte_be16_t client = rte_cpu_to_be_16(FIRST_FLOW_PORT + flow);
    *frame = (struct frame){
        .ethernet = {inbound ? our_mac : peer_mac, inbound ? peer_mac : our_mac, RTE_BE16(RTE_ETHER_TYPE_IPV4)},
        .ip = {.version_ihl = RTE_IPV4_VHL_DEF,
               .total_length = rte_cpu_to_be_16(len - offsetof(struct frame, ip)),
               .time_to_live = 64,
               .next_proto_id = IPPROTO_UDP,
               .src_addr = rte_cpu_to_be_32(inbound ? PEER_IP : OUR_IP),
               .dst_addr = rte_cpu_to_be_32(inbound ? OUR_IP : PEER_IP)},
        .udp = {inbound ? service : client, inbound ? client : service,
                rte_cpu_to_be_16(len - offsetof(struct frame, udp)), 0},
        .number = number,
    };
    fill(frame->payload, len - sizeof *frame, number);
    // DPDK sums these bytes as 16-bit words, whatever types wrote them.
    rte_compiler_barrier();
    frame->udp.dgram_cksum = rte_ipv4_udptcp_cksum(&frame->ip, &frame->udp);
    frame->ip.hdr_checksum = rte_ipv4_cksum(&frame->ip);
}

static void send_burst(uint16_t port) {
    struct rte_mbuf *burst[LONGEST_BURST];
    unsigned count = BURSTS[rand() % COUNT_OF(BURSTS)], rule = rand() % RULES;
    // A change of mark ends a compressed session, so most bursts keep to one rule.
    int mixed = rand() % 4 == 0;
    DPDK(rte_pktmbuf_alloc_bulk(pool, burst, count));
    for (unsigned i = 0; i < count; i++, sent_count++) {
        if (mixed && rand() % 4 == 0)
            rule = (rule + 1) % RULES;
        sent[sent_count].len = LENS[rand() % COUNT_OF(LENS)];
        sent[sent_count].flow = rand() % (FLOWS / RULES) * RULES + rule;
        build((void *)rte_pktmbuf_append(burst[i], sent[sent_count].len), sent_count, !echoed);
    }
    unsigned taken = 0;
    for (time_t start = time(NULL); taken < count; taken += rte_eth_tx_burst(port, 0, burst + taken, count - taken))
        CHECK(time(NULL) - start < PATIENCE_SECONDS, "the send queue is stuck");
}

static void check_frame(const struct rte_mbuf *mbuf, unsigned queue) {
    static _Alignas(2) unsigned char wanted[RTE_ETHER_MAX_LEN];
    const struct frame *frame = rte_pktmbuf_mtod(mbuf, const struct frame *);
    CHECK(mbuf->data_len >= sizeof *frame && frame->number < sent_count, "a frame that was never sent");
    unsigned number = frame->number, len = sent[number].len, flow = sent[number].flow, rule = flow % RULES;
    CHECK(number >= next_in_flow[flow], "frame %u came twice, or out of order", number);
    next_in_flow[flow] = number + 1;
    CHECK(mbuf->pkt_len == len && mbuf->data_len == len, "frame %u has %u bytes, not %u", number, mbuf->pkt_len, len);

    // A peer writes an IP header of its own.
    size_t from = echoed ? offsetof(struct frame, udp) : 0;
    build((void *)wanted, number, 1);
    CHECK(!memcmp((const char *)frame + from, wanted + from, len - from), "frame %u has wrong bytes", number);
    uint64_t flags = RTE_MBUF_F_RX_IP_CKSUM_GOOD | RTE_MBUF_F_RX_L4_CKSUM_GOOD | RTE_MBUF_F_RX_FDIR_ID;
    CHECK((mbuf->ol_flags & flags) == flags, "frame %u has flags %#lx", number, mbuf->ol_flags);
    CHECK(mbuf->hash.fdir.hi == FIRST_MARK + rule, "frame %u has mark %#x", number, mbuf->hash.fdir.hi);

    uint32_t tuple[] = {PEER_IP, OUR_IP, (FIRST_SERVICE_PORT + rule) << 16 | (FIRST_FLOW_PORT + flow)};
    uint32_t hash = rte_softrss(tuple, COUNT_OF(tuple), key);
    CHECK(queue == hash % queues, "frame %u, of hash %#x, came to queue %u", number, hash, queue);
    right_hashes += mbuf->hash.rss == hash;
    in_queue[queue]++;
    rules[rule].frames++;
    rules[rule].bytes += len + RTE_ETHER_CRC_LEN;
    received_count++;
}

static void receive_all(void) {
    for (time_t start = time(NULL); received_count < sent_count;) {
        unsigned before = received_count;
        for (unsigned queue = 0; queue < queues; queue++) {
            // Short polls stop inside a compressed session. The vector routine wants multiples of four.
            struct rte_mbuf *burst[32];
            unsigned count = rte_eth_rx_burst(RECEIVER, queue, burst, 4 << rand() % 4);
            for (unsigned i = 0; i < count; i++)
                check_frame(burst[i], queue);
            rte_pktmbuf_free_bulk(burst, count);
        }
        if (received_count == before)
            usleep(1000);
        CHECK(time(NULL) - start < PATIENCE_SECONDS, "%u of %u frames came", received_count, sent_count);
    }
}

static void check_counter(unsigned rule) {
    struct rte_flow_query_count count = {0};
    struct rte_flow_action actions[] = {{RTE_FLOW_ACTION_TYPE_COUNT, NULL}, {RTE_FLOW_ACTION_TYPE_END, NULL}};
    DPDK(rte_flow_query(RECEIVER, rules[rule].handle, actions, &count, NULL));
    CHECK(count.hits == rules[rule].frames && count.bytes == rules[rule].bytes,
          "rule %u counted %lu frames and %lu bytes, not %lu and %lu", rule, count.hits, count.bytes,
          rules[rule].frames, rules[rule].bytes);
}

int main(int count, char **arguments) {
    setvbuf(stdout, NULL, _IOLBF, 0);
    int used = rte_eal_init(count, arguments);
    CHECK(used >= 0 && count - used >= 2, "usage: dpdk_check EAL_OPTION... -- QUEUES [MAC]");
    queues = atoi(arguments[used + 1]);
    echoed = count - used > 2;
    uint16_t ports = echoed ? 1 : 2, sender = ports - 1;
    CHECK(rte_is_power_of_2(queues) && queues <= MAX_QUEUES, "1, 2 or 4 queues");
    CHECK(rte_eth_dev_count_avail() == ports, "DPDK found %u ports", rte_eth_dev_count_avail());
    if (echoed)
        DPDK(rte_ether_unformat_addr(arguments[used + 2], &peer_mac));
    else
        DPDK(rte_eth_macaddr_get(sender, &peer_mac));
    DPDK(rte_eth_macaddr_get(RECEIVER, &our_mac));

    srand(1);
    for (unsigned i = 0; i < sizeof key; i++)
        key[i] = rand();
    pool = rte_pktmbuf_pool_create("frames", (queues + 2) * DESCRIPTORS, 0, 0, RTE_MBUF_DEFAULT_BUF_SIZE, 0);
    CHECK(pool, "%s", rte_strerror(rte_errno));
    for (uint16_t port = 0; port < ports; port++)
        start_port(port, port == RECEIVER ? queues : 1);
    for (unsigned rule = 0; rule < RULES; rule++)
        rules[rule].handle = add_rule(rule);

    int compressed = 0;
    while (sent_count < (echoed ? FRAMES / 5 : FRAMES)) {
        send_burst(sender);
        compressed = compressed || a_session_waits();
        receive_all();
    }
    for (unsigned rule = 0; rule < RULES; rule++)
        check_counter(rule);
    for (unsigned queue = 0; queue < queues; queue++)
        CHECK(in_queue[queue], "queue %u got no frame", queue);

    struct rte_eth_burst_mode receive, send;
    DPDK(rte_eth_rx_burst_mode_get(RECEIVER, 0, &receive));
    DPDK(rte_eth_tx_burst_mode_get(sender, 0, &send));
    printf("ok %u frames; receive: %s; CQEs: %s; hashes: %s; send: %s\n", received_count, receive.info,
           compressed ? "compressed" : "whole", right_hashes == received_count ? "all" : "some", send.info);
    for (uint16_t port = 0; port < ports; port++) {
        DPDK(rte_eth_dev_stop(port));
        DPDK(rte_eth_dev_close(port));
    }
    return rte_eal_cleanup() != 0;
}
