/* Makes and destroys one row's queues. Only one set is alive at a time. */
#include "peer.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct app A;
struct device D;

static struct ibv_mr *mr;
static struct ibv_qp *qps[MAX_QUEUES];
static uint32_t qp_count;

void die(const char *what, const char *file, int line)
{
	fprintf(stderr, "%s:%d: failed: %s (errno %d)\n", file, line, what, errno);
	exit(1);
}

void open_device(enum mode mode, const char *sysfs)
{
	setenv("SYSFS_PATH", sysfs, 1);
	setenv("MLX5_SINGLE_THREADED", mode == LOCKED ? "0" : "1", 1);
	struct ibv_device **list = ibv_get_device_list(NULL);
	/* A real card is never opened. */
	CHECK(list && list[0] && !strcmp(ibv_get_device_name(list[0]), "null_0"));
	CHECK(D.ctx = ibv_open_device(list[0]));
	ibv_free_device_list(list);
	CHECK(D.pd = ibv_alloc_pd(D.ctx));
	D.td = NULL, D.parent = NULL;
	if (mode == FASTEST) {
		CHECK(D.td = ibv_alloc_td(D.ctx, &(struct ibv_td_init_attr){}));
		CHECK(D.parent = ibv_alloc_parent_domain(D.ctx, &(struct ibv_parent_domain_init_attr){ .pd = D.pd, .td = D.td }));
	}
}

void close_device(void)
{
	CHECK(!(D.parent && ibv_dealloc_pd(D.parent)) && !(D.td && ibv_dealloc_td(D.td)));
	CHECK(!ibv_dealloc_pd(D.pd) && !ibv_close_device(D.ctx));
}

/* The null device ignores the attributes, but libmlx5 will not post before RTS. */
void make_ready(struct ibv_qp *qp)
{
	/* libmlx5 offers checksums only once it has seen the port. */
	int mask = IBV_QP_STATE | (qp->qp_type == IBV_QPT_RAW_PACKET ? IBV_QP_PORT : 0);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state, .port_num = 1 }, mask));
}

static struct ibv_qp *make_qp(enum mode mode, const struct shape *shape)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = A.cq, .recv_cq = A.cq, .srq = A.srq, .qp_type = IBV_QPT_RC,
		.cap = { shape->depth, A.srq ? 0 : shape->depth, 1, !A.srq, shape->inline_len },
		.comp_mask = IBV_QP_INIT_ATTR_PD, .pd = D.parent ? D.parent : D.pd,
	};
	if (shape->receives == ENDPOINT)
		attr.cap.max_inline_data += sizeof(struct ibv_tmh);
	if (mode != LOCKED) {
		attr.comp_mask |= IBV_QP_INIT_ATTR_SEND_OPS_FLAGS;
		attr.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE;
	}
	if (shape->link != INFINIBAND)
		attr.qp_type = IBV_QPT_RAW_PACKET, attr.send_ops_flags = IBV_QP_EX_WITH_SEND;
	struct ibv_qp *qp = ibv_create_qp_ex(D.ctx, &attr);
	CHECK(qp);
	make_ready(qp);
	return qp;
}

static void make_srq(const struct shape *shape)
{
	struct ibv_pd *domain = D.parent ? D.parent : D.pd;
	if (shape->receives == SHARED)
		CHECK(A.srq = ibv_create_srq(domain, &(struct ibv_srq_init_attr){ .attr = { ROUND, 1 } }));
	if (shape->receives >= TAGGED)
		CHECK(A.srq = ibv_create_srq_ex(D.ctx, &(struct ibv_srq_init_attr_ex){
			.attr = { ROUND, 1 }, .srq_type = IBV_SRQT_TM, .pd = domain, .cq = A.cq, .tm_cap = { TAGS, ROUND },
			.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ | IBV_SRQ_INIT_ATTR_TM }));
}

/* Fills in the address and the key, and returns the loops' copy of the arguments. */
struct arguments *peer_open(enum mode mode, const char *sysfs, const struct shape *shape, const struct arguments *given)
{
	static char memory[4096];
	A = (struct app){ .arg = *given };
	null_link = shape->link;
	open_device(mode, sysfs);
	CHECK(mr = ibv_reg_mr(D.pd, memory, sizeof memory, IBV_ACCESS_LOCAL_WRITE));
	A.arg.addr = (uintptr_t)memory, A.arg.lkey = mr->lkey;

	CHECK(A.cqx = ibv_create_cq_ex(D.ctx, &(struct ibv_cq_init_attr_ex){
		.cqe = shape->depth * shape->queue_pairs, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_TM_INFO,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = mode == FASTEST ? IBV_CREATE_CQ_ATTR_SINGLE_THREADED : 0 }));
	A.cq = ibv_cq_ex_to_cq(A.cqx);
	make_srq(shape);
	CHECK(shape->queue_pairs < MAX_QUEUES);
	for (qp_count = 0; qp_count < shape->queue_pairs; qp_count++) {
		qps[qp_count] = make_qp(mode, shape);
		A.all_qpx[qp_count] = ibv_qp_to_qp_ex(qps[qp_count]);
	}
	A.qp = qps[0], A.qpx = A.all_qpx[0];
	return &A.arg;
}

void peer_close(void)
{
	while (qp_count)
		CHECK(!ibv_destroy_qp(qps[--qp_count]));
	CHECK(!(A.srq && ibv_destroy_srq(A.srq)) && !ibv_destroy_cq(A.cq) && !ibv_dereg_mr(mr));
	close_device();
}
