// What DPDK pays for a 64-byte frame in bursts of 32: dpdk_frames EAL_OPTION... -- KIND ROW
//
// The second port sends to the first. KIND says which end is counted, and how it returns memory:
// `receive`, `receive-raw` (straight to the pool), `send` or `send-fast-free`.
//: cc -I=/usr/include/dpdk -I=/usr/include/x86_64-linux-gnu/dpdk -include rte_config.h -march=corei7
//: cc -O3 -lrte_eal -lrte_ethdev -lrte_mbuf -lrte_mempool -lrte_net

#define _GNU_SOURCE
#include <rte_ethdev.h>
#include <rte_version.h>

#include "meter.h"

#define DPDK(call) CHECK((call) >= 0, "DPDK refused")

enum { RECEIVER, SENDER };
enum { BURST = 32, FRAME = 64, DESCRIPTORS = 1024, WARM_BURSTS = 48, BURSTS = 32 };

static struct rte_mempool *pools[2];
static struct rte_mbuf *burst[BURST];
static uint64_t checksum;
static _Alignas(8) unsigned char frame[FRAME];

MEASURED void take_and_send(void) {
    DPDK(rte_pktmbuf_alloc_bulk(pools[SENDER], burst, BURST));
    for (int i = 0; i < BURST; i++)
        burst[i]->pkt_len = burst[i]->data_len = FRAME;
    // This also frees the mbufs of earlier bursts.
    CHECK(rte_eth_tx_burst(SENDER, 0, burst, BURST) == BURST, "the send queue is full");
}

// Reads each frame's length and first word, as the loops of `versus` do.
static inline __attribute__((always_inline)) void receive_and_read(void) {
    uint64_t sum = 0;
    unsigned count = found = rte_eth_rx_burst(RECEIVER, 0, burst, BURST);
    for (unsigned i = 0; i < count; i++)
        sum += rte_pktmbuf_data_len(burst[i]) + *rte_pktmbuf_mtod(burst[i], uint64_t *);
    checksum += sum;
}

MEASURED void receive_and_free(void) {
    receive_and_read();
    rte_pktmbuf_free_bulk(burst, found);
}

// Right only for mbufs that have one segment and one owner, and hold their own bytes.
MEASURED void receive_and_put(void) {
    receive_and_read();
    rte_mempool_put_bulk(pools[RECEIVER], (void **)burst, found);
}

static void write_frame(struct rte_mempool *, void *, void *object, unsigned) {
    struct rte_mbuf *mbuf = object;
    memcpy((char *)mbuf->buf_addr + RTE_PKTMBUF_HEADROOM, frame, FRAME);
}

static void start_port(uint16_t port, uint64_t send_offloads) {
    pools[port] = rte_pktmbuf_pool_create(port ? "sent" : "received", 4095, 256, 0, RTE_MBUF_DEFAULT_BUF_SIZE, 0);
    CHECK(pools[port], "%s", rte_strerror(rte_errno));
    DPDK(rte_eth_dev_configure(port, 1, 1, &(struct rte_eth_conf){.txmode.offloads = send_offloads}));
    DPDK(rte_eth_rx_queue_setup(port, 0, DESCRIPTORS, 0, NULL, pools[port]));
    DPDK(rte_eth_tx_queue_setup(port, 0, DESCRIPTORS, 0, NULL));
}

int main(int count, char **arguments) {
    start_meter();
    int used = rte_eal_init(count, arguments);
    CHECK(used >= 0 && count - used == 3, "usage: dpdk_frames EAL_OPTION... -- KIND ROW");
    const char *kind = arguments[used + 1], *row = arguments[used + 2];
    bool counts_sends = !strncmp(kind, "send", 4);
    void (*receive)(void) = strcmp(kind, "receive-raw") ? receive_and_free : receive_and_put;

    start_port(RECEIVER, 0);
    start_port(SENDER, strcmp(kind, "send-fast-free") ? 0 : RTE_ETH_TX_OFFLOAD_MBUF_FAST_FREE);
    struct rte_ether_hdr *header = (void *)frame;
    DPDK(rte_eth_macaddr_get(RECEIVER, &header->dst_addr));
    DPDK(rte_eth_macaddr_get(SENDER, &header->src_addr));
    // IEEE's type for local experiments.
    header->ether_type = RTE_BE16(0x88b5);
    rte_mempool_obj_iter(pools[SENDER], write_frame, NULL);
    // The sender's own receive queue takes mbufs from its pool, but no frame is ever sent to it.
    DPDK(rte_eth_dev_start(RECEIVER));
    DPDK(rte_eth_dev_start(SENDER));
    DPDK(rte_eth_promiscuous_enable(RECEIVER));

    long cost = 0;
    for (int round = 0; round < WARM_BURSTS + BURSTS; round++) {
        metering = round >= WARM_BURSTS && counts_sends;
        cost += instructions(take_and_send);
        metering = round >= WARM_BURSTS && !counts_sends;
        drain(receive, &cost);
    }
    uint64_t first_word;
    memcpy(&first_word, frame, sizeof first_word);
    CHECK(checksum == (FRAME + first_word) * BURST * (WARM_BURSTS + BURSTS), "frames were lost, changed or added");

    struct rte_eth_burst_mode routine;
    DPDK(counts_sends ? rte_eth_tx_burst_mode_get(SENDER, 0, &routine) : rte_eth_rx_burst_mode_get(RECEIVER, 0, &routine));
    printf("version %s\nrow %s %.0f %s\n", rte_version(), row, (double)cost / (BURST * BURSTS), routine.info);
    for (uint16_t port = 0; port < COUNT_OF(pools); port++) {
        DPDK(rte_eth_dev_stop(port));
        DPDK(rte_eth_dev_close(port));
    }
    return rte_eal_cleanup() != 0;
}
