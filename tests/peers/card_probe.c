// Checks, through libibverbs and the kernel, features of the software card that rdma-core's own
// tools and tests do not reach.
//
//   card_probe DEVICE blueflame|events|source-qpn|drop-three
//   card_probe ADDRESS tcp-receive|tcp-send
#include <arpa/inet.h>
#include <err.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
    do { \
        if (!(condition)) err(1, "line %d: %s", __LINE__, #condition); \
    } while (0)

enum { PORT = 1, QKEY = 0x1234, GRH_BYTES = 40, TCP_PORT = 18700, TCP_WORDS = 1 << 17 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_ah_attr own_port = {.port_num = PORT};
static char buffer[256];
static struct ibv_sge whole_buffer;

static void open_device(const char *name) {
    struct ibv_device **device = ibv_get_device_list(NULL);
    CHECK(device);
    while (*device && strcmp(ibv_get_device_name(*device), name)) device++;
    CHECK(*device && (context = ibv_open_device(*device)));
    CHECK((pd = ibv_alloc_pd(context)) && (cq = ibv_create_cq(context, 64, NULL, NULL, 0)));
    struct ibv_mr *mr = ibv_reg_mr(pd, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE);
    struct ibv_port_attr port;
    CHECK(mr && !ibv_query_port(context, PORT, &port));
    own_port.dlid = port.lid;
    whole_buffer = (struct ibv_sge){(uintptr_t)buffer, sizeof buffer, mr->lkey};
}

static struct ibv_qp *create_qp(enum ibv_qp_type type, struct ibv_srq *srq, uint32_t source_qpn) {
    struct ibv_qp_init_attr_ex attr = {
        .send_cq = cq, .recv_cq = cq, .srq = srq, .qp_type = type, .sq_sig_all = 1, .pd = pd,
        .cap = {.max_send_wr = 8, .max_recv_wr = 8, .max_send_sge = 1, .max_recv_sge = 1},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_CREATE_FLAGS,
        .create_flags = source_qpn ? IBV_QP_CREATE_SOURCE_QPN : 0, .source_qpn = source_qpn,
    };
    struct ibv_qp *qp = ibv_create_qp_ex(context, &attr);
    CHECK(qp);
    return qp;
}

static void move(struct ibv_qp *qp, struct ibv_qp_attr attr, int mask) {
    CHECK(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | mask));
}

static struct ibv_qp *ready_ud(uint32_t source_qpn) {
    struct ibv_qp *qp = create_qp(IBV_QPT_UD, NULL, source_qpn);
    // A QP with a source number takes no attribute but its state.
    int plain = source_qpn ? 0 : ~0;
    move(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = QKEY},
         plain & (IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    move(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, 0);
    move(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, plain & IBV_QP_SQ_PSN);
    return qp;
}

static void ready_to_receive(struct ibv_qp *qp, const struct ibv_qp *peer) {
    move(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE},
         IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
    move(qp, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp_num, .ah_attr = own_port},
         IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
}

static void post(struct ibv_qp *qp, struct ibv_send_wr request) {
    struct ibv_sge start = {whole_buffer.addr, 64, whole_buffer.lkey};
    struct ibv_send_wr *refused;
    request.sg_list = &start;
    request.num_sge = 1;
    CHECK(!ibv_post_send(qp, &request, &refused));
}

static void send_datagram(struct ibv_qp *from, const struct ibv_qp *to) {
    struct ibv_ah *ah = ibv_create_ah(pd, &own_port);
    CHECK(ah);
    post(from, (struct ibv_send_wr){.opcode = IBV_WR_SEND, .wr.ud = {ah, to->qp_num, QKEY}});
}

static struct ibv_wc completion(enum ibv_wc_status status) {
    struct ibv_wc wc;
    while (!ibv_poll_cq(cq, 1, &wc)) sched_yield();
    if (wc.status != status) errx(1, "completion: %s", ibv_wc_status_str(wc.status));
    return wc;
}

// The kernel reports the events of QPs from a work queue, so two of them may come in either order.
static void expect_events(uint64_t types) {
    while (types) {
        struct ibv_async_event event;
        CHECK(!ibv_get_async_event(context, &event));
        if (!(types >> event.event_type & 1)) errx(1, "event: %s", ibv_event_type_str(event.event_type));
        types &= ~(1ull << event.event_type);
        ibv_ack_async_event(&event);
    }
}

static void blueflame(void) {
    struct mlx5dv_qp queue = {0};
    struct mlx5dv_obj object = {.qp = {create_qp(IBV_QPT_RC, NULL, 0), &queue}};
    CHECK(!mlx5dv_init_obj(&object, MLX5DV_OBJ_QP));
    printf("%u\n", queue.bf.size);
}

static void events(void) {
    struct ibv_srq *srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 8, .max_sge = 1}});
    CHECK(srq);
    struct ibv_recv_wr receive = {.sg_list = &whole_buffer, .num_sge = 1}, *refused;
    for (int i = 0; i < 2; i++) CHECK(!ibv_post_srq_recv(srq, &receive, &refused));
    struct ibv_srq_attr limit = {.srq_limit = 2};
    CHECK(!ibv_modify_srq(srq, &limit, IBV_SRQ_LIMIT) && !ibv_query_srq(srq, &limit) && limit.srq_limit == 2);

    struct ibv_qp *sender = create_qp(IBV_QPT_RC, NULL, 0), *receiver = create_qp(IBV_QPT_RC, srq, 0);
    ready_to_receive(sender, receiver);
    ready_to_receive(receiver, sender);
    move(sender, (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS},
         IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
    post(sender, (struct ibv_send_wr){.opcode = IBV_WR_SEND});
    for (int i = 0; i < 2; i++) completion(IBV_WC_SUCCESS);
    expect_events(1 << IBV_EVENT_COMM_EST | 1 << IBV_EVENT_SRQ_LIMIT_REACHED);
    CHECK(!ibv_query_srq(srq, &limit) && limit.srq_limit == 0);

    // The buffer's key allows no remote access.
    post(sender, (struct ibv_send_wr){.opcode = IBV_WR_RDMA_WRITE, .wr.rdma = {whole_buffer.addr, whole_buffer.lkey}});
    completion(IBV_WC_REM_ACCESS_ERR);
    expect_events(1 << IBV_EVENT_QP_ACCESS_ERR | 1 << IBV_EVENT_QP_LAST_WQE_REACHED);
    struct ibv_qp_attr attr;
    CHECK(!ibv_query_qp(receiver, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}) && attr.qp_state == IBV_QPS_ERR);
}

static void source_qpn(void) {
    struct ibv_qp *underlay = ready_ud(0), *receiver = ready_ud(0);
    struct ibv_recv_wr receive = {.sg_list = &whole_buffer, .num_sge = 1}, *refused;
    CHECK(!ibv_post_recv(receiver, &receive, &refused));
    struct ibv_qp *sender = ready_ud(underlay->qp_num);
    send_datagram(sender, receiver);
    struct ibv_wc first = completion(IBV_WC_SUCCESS), second = completion(IBV_WC_SUCCESS);
    struct ibv_wc arrival = first.opcode == IBV_WC_RECV ? first : second;
    CHECK(arrival.src_qp == underlay->qp_num && arrival.byte_len == GRH_BYTES + 64);
    CHECK(!ibv_destroy_qp(sender));
}

static void drop_three(void) {
    struct ibv_qp *sender = ready_ud(0), *empty = ready_ud(0);
    for (int i = 0; i < 3; i++) {
        send_datagram(sender, empty);
        completion(IBV_WC_SUCCESS);
    }
}

static void tcp(const char *host, int receiving) {
    static uint32_t sent[TCP_WORDS], received[TCP_WORDS];
    for (uint32_t i = 0; i < TCP_WORDS; i++) sent[i] = i;
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(TCP_PORT)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(fd >= 0 && inet_pton(AF_INET, host, &address.sin_addr) == 1);
    if (receiving) {
        CHECK(!bind(fd, (struct sockaddr *)&address, sizeof address) && !listen(fd, 1));
        CHECK(recv(accept(fd, NULL, NULL), received, sizeof received, MSG_WAITALL) == sizeof received);
        CHECK(!memcmp(sent, received, sizeof sent));
    } else {
        CHECK(!connect(fd, (struct sockaddr *)&address, sizeof address));
        CHECK(write(fd, sent, sizeof sent) == sizeof sent);
    }
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*run)(void);
    } probes[] = {{"blueflame", blueflame}, {"events", events}, {"source-qpn", source_qpn}, {"drop-three", drop_three}};
    if (argc != 3) errx(2, "usage: card_probe DEVICE|ADDRESS PROBE");
    // A completion or an event that never comes ends the probe.
    alarm(120);
    int receiving = !strcmp(argv[2], "tcp-receive");
    if (receiving || !strcmp(argv[2], "tcp-send")) {
        tcp(argv[1], receiving);
        return 0;
    }
    for (size_t i = 0; i < sizeof probes / sizeof *probes; i++) {
        if (!strcmp(argv[2], probes[i].name)) {
            open_device(argv[1]);
            probes[i].run();
            return 0;
        }
    }
    errx(2, "no probe is named %s", argv[2]);
}
