/* Makes and destroys a program's queues. Only one program is alive at a time. */
#include "program.h"
#include <stdlib.h>

struct program P;

static struct ibv_mr *mr;
static _Bool is_dc;

/* Makes the UD QPs of the next program DC initiators, whose WQEs have the same parts. */
void program_choose_dc(void) { is_dc = 1; }

static struct ibv_qp *make_initiator(struct ibv_qp_init_attr_ex *attr)
{
	attr->qp_type = IBV_QPT_DRIVER;
	return mlx5dv_create_qp(D.ctx, attr, &(struct mlx5dv_qp_init_attr){
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI });
}

static struct ibv_cq_ex *make_cq(uint32_t entries)
{
	struct ibv_cq_ex *cq = ibv_create_cq_ex(D.ctx, &(struct ibv_cq_init_attr_ex){
		.cqe = entries, .wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM | IBV_WC_EX_WITH_QP_NUM |
			IBV_WC_EX_WITH_FLOW_TAG | IBV_WC_EX_WITH_COMPLETION_TIMESTAMP,
		.comp_mask = IBV_CQ_INIT_ATTR_MASK_FLAGS, .flags = IBV_CREATE_CQ_ATTR_SINGLE_THREADED });
	CHECK(cq);
	return cq;
}

static void make_connection(struct connection *c, const struct setup *setup)
{
	static const enum ibv_qp_type types[] = { IBV_QPT_RC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_RAW_PACKET };
	int has_receives = setup->receives == OWN_RECEIVES;
	c->send_cq = P.cq ? P.cq : make_cq(setup->depth);
	c->receive_cq = P.cq ? P.cq : make_cq(setup->depth);
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = ibv_cq_ex_to_cq(c->send_cq), .recv_cq = ibv_cq_ex_to_cq(c->receive_cq),
		.srq = P.srq, .qp_type = types[setup->transport], .pd = D.parent,
		.cap = { setup->depth, has_receives ? setup->depth : 0, setup->send_segments, has_receives, setup->max_inline },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .send_ops_flags = IBV_QP_EX_WITH_SEND,
	};
	if (setup->transport == RC)
		attr.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM |
			IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	if (setup->loans)
		attr.send_ops_flags |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV;
	CHECK(c->qp = is_dc ? make_initiator(&attr) : ibv_create_qp_ex(D.ctx, &attr));
	make_ready(c->qp);
	c->qpx = ibv_qp_to_qp_ex(c->qp);
	P.qp_table[c->qp->qp_num % QP_TABLE] = c - P.connection;
	for (uint32_t i = 0; has_receives && i < setup->depth; i++) {
		char *buffer = take();
		post_receive(c->qp, buffer, (uintptr_t)buffer + (c - P.connection));
	}
}

void program_open(const char *sysfs, const struct setup *setup)
{
	P = (struct program){ .qps = setup->qps, .len = setup->len, .top = P.free,
		.remote_address = REMOTE_ADDRESS, .rkey = REMOTE_KEY, .remote_srq = REMOTE_SRQ, .remote_qp = 2, .queue_key = 1 };
	null_link = setup->transport == RAW_PACKET ? ETHERNET : INFINIBAND;
	open_device(FASTEST, sysfs);

	uint32_t rings[] = { [OWN_RECEIVES] = setup->qps, [SHARED_RECEIVES] = 1 };
	size_t count = rings[setup->receives] * setup->depth + SPARE_BUFFERS;
	size_t stride = (setup->len + MAX_QPS - 1) / MAX_QPS * MAX_QPS;
	CHECK(setup->qps <= MAX_QPS && count <= MAX_BUFFERS);
	CHECK(P.memory = aligned_alloc(MAX_QPS, count * stride));
	memset(P.memory, 0, count * stride);
	CHECK(mr = ibv_reg_mr(D.pd, P.memory, count * stride, IBV_ACCESS_LOCAL_WRITE));
	P.lkey = mr->lkey;
	for (size_t i = 0; i < count; i++) {
		/* For the runs that are written again and again as they are. */
		P.memory[i * stride] = i % RUN;
		give_back(P.memory + i * stride);
	}

	if (!setup->own_cqs)
		P.cq = make_cq(2 * setup->depth * setup->qps);
	if (setup->transport == UD)
		CHECK(P.ah = ibv_create_ah(D.pd, &(struct ibv_ah_attr){ .dlid = 1, .port_num = 1 }));
	if (setup->receives == SHARED_RECEIVES)
		CHECK(P.srq = ibv_create_srq(D.parent, &(struct ibv_srq_init_attr){ .attr = { setup->depth, 1 } }));
	for (uint32_t i = 0; P.srq && i < setup->depth; i++) {
		char *buffer = take();
		post_receive(NULL, buffer, (uintptr_t)buffer);
	}
	EACH_CONNECTION(c)
		make_connection(c, setup);
}

void program_close(void)
{
	EACH_CONNECTION(c) {
		CHECK(!ibv_destroy_qp(c->qp));
		if (!P.cq)
			CHECK(!ibv_destroy_cq(ibv_cq_ex_to_cq(c->send_cq)) && !ibv_destroy_cq(ibv_cq_ex_to_cq(c->receive_cq)));
	}
	CHECK(!(P.srq && ibv_destroy_srq(P.srq)) && !(P.ah && ibv_destroy_ah(P.ah)));
	CHECK(!(P.cq && ibv_destroy_cq(ibv_cq_ex_to_cq(P.cq))) && !ibv_dereg_mr(mr));
	free(P.memory);
	is_dc = 0;
	close_device();
}
