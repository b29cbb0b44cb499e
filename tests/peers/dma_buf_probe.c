/*
 * libibverbs moves data into and out of a dma-buf, and waits on a moderated CQ: dma_buf_probe DEVICE [GID_INDEX]
 *
 * The exporter is udmabuf, so the memory is the host's. No GPU takes part.
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <infiniband/verbs.h>
#include <linux/udmabuf.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#define MADE(call) ({ __auto_type made = (call); if (!made) err(1, #call); made; })
#define DONE(call) do { if ((errno = (call))) err(1, #call); } while (0)
#define CALLED(call) ({ int result = (call); if (result < 0) err(1, #call); result; })

/* The region starts inside a page, and its iova is no address of this process. */
enum { PORT = 1, SIZE = 1 << 20, OFFSET = 0x3040, IOVA = 0x40, LENGTH = 100000 };
enum { ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE };

static struct ibv_context *open_device(const char *name)
{
	for (struct ibv_device **device = MADE(ibv_get_device_list(NULL)); *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			return MADE(ibv_open_device(*device));
	errx(1, "no device is named %s", name);
}

static struct ibv_qp *loopback_qp(struct ibv_pd *pd, struct ibv_cq *cq, int gid_index)
{
	struct ibv_port_attr port;
	DONE(ibv_query_port(pd->context, PORT, &port));
	struct ibv_qp *qp = MADE(ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RC, .cap = { 4, 1, 1, 1, 0 }, .sq_sig_all = 1 }));
	struct ibv_qp_attr step = {
		.qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = ACCESS, .path_mtu = port.active_mtu,
		.dest_qp_num = qp->qp_num, .timeout = 14, .retry_cnt = 7,
		.ah_attr = { .port_num = PORT, .dlid = port.lid, .is_global = 1, .grh = { .sgid_index = gid_index, .hop_limit = 1 } } };
	DONE(ibv_query_gid(pd->context, PORT, gid_index, &step.ah_attr.grh.dgid));
	DONE(ibv_modify_qp(qp, &step, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	step.qp_state = IBV_QPS_RTR;
	DONE(ibv_modify_qp(qp, &step, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
					      IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	step.qp_state = IBV_QPS_RTS;
	DONE(ibv_modify_qp(qp, &step, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_SQ_PSN |
					      IBV_QP_MAX_QP_RD_ATOMIC));
	return qp;
}

/* One completion is fewer than the CQ's moderation count, so only its period can end the wait. */
static void copy(struct ibv_qp *qp, const struct ibv_mr *to, uint64_t target, const struct ibv_mr *from, uint64_t source)
{
	struct ibv_sge segment = { source, LENGTH, from->lkey };
	struct ibv_send_wr request = { .opcode = IBV_WR_RDMA_WRITE, .sg_list = &segment, .num_sge = 1,
				       .wr.rdma = { target, to->rkey } }, *bad;
	struct ibv_cq *cq = qp->send_cq;
	struct ibv_wc completion;
	DONE(ibv_req_notify_cq(cq, 0));
	DONE(ibv_post_send(qp, &request, &bad));
	CALLED(ibv_get_cq_event(cq->channel, &cq, &(void *){ NULL }));
	ibv_ack_cq_events(cq, 1);
	if (ibv_poll_cq(cq, 1, &completion) != 1 || completion.status != IBV_WC_SUCCESS)
		errx(1, "the write did not succeed");
}

int main(int argc, char **argv)
{
	if (argc != 2 && argc != 3)
		errx(2, "usage: dma_buf_probe DEVICE [GID_INDEX]");
	alarm(120);
	int memory = CALLED(memfd_create("dma-buf", MFD_ALLOW_SEALING));
	CALLED(ftruncate(memory, SIZE));
	CALLED(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK));
	struct udmabuf_create export = { .memfd = memory, .size = SIZE };
	int dma_buf = CALLED(ioctl(CALLED(open("/dev/udmabuf", O_RDWR)), UDMABUF_CREATE, &export));

	struct ibv_context *context = open_device(argv[1]);
	struct ibv_pd *pd = MADE(ibv_alloc_pd(context));
	struct ibv_cq *cq = MADE(ibv_create_cq(context, 4, NULL, MADE(ibv_create_comp_channel(context)), 0));
	DONE(ibv_modify_cq(cq, &(struct ibv_modify_cq_attr){ IBV_CQ_ATTR_MODERATE, { .cq_count = 16, .cq_period = 2000 } }));
	struct ibv_qp *qp = loopback_qp(pd, cq, argc == 3 ? atoi(argv[2]) : 0);

	static uint8_t host[2][LENGTH], landed[LENGTH];
	for (int i = 0; i < LENGTH; i++)
		host[0][i] = 1 + i % 251;
	struct ibv_mr *host_mr = MADE(ibv_reg_mr(pd, host, sizeof host, ACCESS));
	struct ibv_mr *buffer_mr = MADE(ibv_reg_dmabuf_mr(pd, OFFSET, LENGTH, IOVA, dma_buf, ACCESS));
	CALLED(close(dma_buf));
	copy(qp, buffer_mr, IOVA, host_mr, (uintptr_t)host[0]);
	copy(qp, host_mr, (uintptr_t)host[1], buffer_mr, IOVA);
	DONE(ibv_dereg_mr(buffer_mr));
	CALLED(pread(memory, landed, LENGTH, OFFSET));
	if (memcmp(host[0], landed, LENGTH) || memcmp(host[0], host[1], LENGTH))
		errx(1, "the bytes differ");
	printf("%d bytes went into a dma-buf and came back\n", LENGTH);
}
