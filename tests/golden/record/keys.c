/*
 * Prints tests/data/keys.json: the bytes that libmlx5 writes to bind and invalidate type 2 memory
 * windows on an RC QP, and to post on a DC initiator. record.sh builds and runs it.
 *
 * A case is a list of requests under one doorbell. Local data starts at `memory`, and so does a
 * window unless it is zero-based. A bind gives the window its next key, which later requests name.
 */
#define _GNU_SOURCE
#include "picture.h"

enum { WINDOW = 0x00b1b2fe, REMOTE_KEY = 0x00c1c2c3, IMMEDIATE = 0x01020304, TARGET = 0x0d1d2d, LID = 0x1234, LEVEL = 3 };
static const uint64_t remote_address = 0x2122232425262728, access_key = 0x3132333435363738;
static const uint64_t operand = 0x4142434445464748, compare = 0x5152535455565758;
static const union ibv_gid gid = { .raw = { 0xfe, 0x80, [8] = 0x61, 0x62, 0x63, 0x64, 0x65, 0x66, 0x67, 0x68 } };

enum operation { END, BIND, INVALIDATE, SEND, SEND_IMM, SEND_INV, WRITE, WRITE_IMM, READ, FETCH_ADD, COMPARE_SWAP };
static const char *const names[] = { NULL, "bind", "local_invalidate", "send", "send_imm", "send_invalidate",
				     "write", "write_imm", "read", "fetch_add", "compare_swap" };

struct request {
	enum operation operation;
	uint32_t length, access;
	bool unsignalled, fence, copied;
};

struct recording {
	struct request requests[4];
	uint32_t index; /* The block at which the first request starts. */
	bool after_bind; /* The request before it, under an earlier doorbell, was a bind. */
	bool global; /* The address has a GRH. */
};

enum { READABLE = IBV_ACCESS_REMOTE_READ, WRITABLE = IBV_ACCESS_REMOTE_WRITE };

static const struct recording windows[] = {
	{ { { BIND, 4096, READABLE } } },
	{ { { BIND, 1, WRITABLE } } },
	{ { { BIND, 512, READABLE | WRITABLE } } },
	{ { { BIND, 8, IBV_ACCESS_REMOTE_ATOMIC } } },
	{ { { BIND, 512, WRITABLE | IBV_ACCESS_ZERO_BASED } } },
	{ { { BIND, 512, WRITABLE, .unsignalled = true } } },
	{ { { BIND, 512, WRITABLE, .fence = true } } },
	{ { { BIND, 512, WRITABLE } }, .index = 62 },
	{ { { BIND, 512, WRITABLE } }, .index = 63 },
	{ { { BIND, 512, WRITABLE, .unsignalled = true }, { SEND, 64 } } },
	{ { { BIND, 512, WRITABLE, .unsignalled = true }, { SEND, 16, .copied = true } } },
	{ { { BIND, 512, WRITABLE, .unsignalled = true }, { SEND, 64, .fence = true } } },
	{ { { BIND, 512, WRITABLE, .unsignalled = true }, { SEND, 64, .unsignalled = true }, { SEND, 64 } } },
	{ { { BIND, 512, WRITABLE }, { INVALIDATE }, { BIND, 512, READABLE }, { SEND, 64 } } },
	{ { { INVALIDATE } } },
	{ { { INVALIDATE, .unsignalled = true }, { SEND, 64 } } },
	{ { { INVALIDATE, .fence = true } } },
	{ { { INVALIDATE } }, .index = 63 },
	{ { { INVALIDATE } }, .index = 3, .after_bind = true },
	{ { { SEND, 64 } }, .index = 3, .after_bind = true },
	{ { { SEND_INV, 16 } } },
	{ { { WRITE, 512, .unsignalled = true }, { SEND_INV, 16, .copied = true } } },
};

static const struct recording dc[] = {
	{ { { SEND, 0 } } }, { { { SEND, 64 } } }, { { { SEND, 64 } }, .global = true },
	{ { { SEND, 64, .unsignalled = true } } }, { { { SEND, 64, .fence = true } } },
	{ { { SEND, 8, .copied = true } } }, { { { SEND, 60, .copied = true } } }, { { { SEND, 61, .copied = true } } },
	{ { { SEND_IMM, 64 } } }, { { { WRITE, 64 } } }, { { { WRITE, 8, .copied = true } } },
	{ { { WRITE_IMM, 64 } } }, { { { READ, 64 } } }, { { { FETCH_ADD, 8 } } }, { { { COMPARE_SWAP, 8 } } },
	{ { { SEND, 64 } }, .index = 63 }, { { { WRITE, 64 } }, .index = 63 },
	{ { { SEND, 100, .copied = true } }, .index = 62 },
	{ { { WRITE, 64, .unsignalled = true }, { SEND, 64 } } },
};

struct poster {
	struct ibv_qp_ex *qp;
	struct ibv_ah *ah; /* Only on a DC initiator. */
	/* libmlx5 reads nothing but these keys and the window's type, so the kernel need not know them. */
	struct ibv_mr region;
	struct ibv_mw window;
};

static void add(struct poster *p, const struct request *r)
{
	struct ibv_qp_ex *qp = p->qp;
	qp->wr_flags = (r->unsignalled ? 0 : IBV_SEND_SIGNALED) | (r->fence ? IBV_SEND_FENCE : 0);
	switch (r->operation) {
	case END:
		return;
	case BIND:
		ibv_wr_bind_mw(qp, &p->window, ibv_inc_rkey(p->window.rkey),
			       &(struct ibv_mw_bind_info){ &p->region, (uintptr_t)memory, r->length, r->access });
		p->window.rkey = ibv_inc_rkey(p->window.rkey);
		return;
	case INVALIDATE:
		ibv_wr_local_inv(qp, p->window.rkey);
		return;
	case SEND: ibv_wr_send(qp); break;
	case SEND_IMM: ibv_wr_send_imm(qp, htobe32(IMMEDIATE)); break;
	case SEND_INV: ibv_wr_send_inv(qp, REMOTE_KEY); break;
	case WRITE: ibv_wr_rdma_write(qp, REMOTE_KEY, remote_address); break;
	case WRITE_IMM: ibv_wr_rdma_write_imm(qp, REMOTE_KEY, remote_address, htobe32(IMMEDIATE)); break;
	case READ: ibv_wr_rdma_read(qp, REMOTE_KEY, remote_address); break;
	case FETCH_ADD: ibv_wr_atomic_fetch_add(qp, REMOTE_KEY, remote_address, operand); break;
	case COMPARE_SWAP: ibv_wr_atomic_cmp_swp(qp, REMOTE_KEY, remote_address, compare, operand); break;
	}
	if (p->ah)
		mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), p->ah, TARGET, access_key);
	if (r->copied)
		ibv_wr_set_inline_data(qp, memory, r->length);
	else
		ibv_wr_set_sge(qp, KEY, (uintptr_t)memory, r->length);
}

static void post(struct poster *p, const struct request *requests, int count)
{
	ibv_wr_start(p->qp);
	for (int i = 0; i < count; i++)
		add(p, &requests[i]);
	CHECK(!ibv_wr_complete(p->qp));
}

static struct ibv_qp *create_qp(struct ibv_pd *pd, struct ibv_cq *cq, bool initiator)
{
	struct ibv_qp_init_attr_ex attr = {
		.send_cq = cq, .recv_cq = cq, .pd = pd, .qp_type = initiator ? IBV_QPT_DRIVER : IBV_QPT_RC,
		.cap = { 16, 0, 1, 0, initiator ? 128 : 32 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE };
	if (!initiator) {
		attr.send_ops_flags |= IBV_QP_EX_WITH_BIND_MW | IBV_QP_EX_WITH_LOCAL_INV | IBV_QP_EX_WITH_SEND_WITH_INV;
		return ibv_create_qp_ex(pd->context, &attr);
	}
	attr.send_ops_flags |= IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM | IBV_QP_EX_WITH_RDMA_READ |
			       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP;
	return mlx5dv_create_qp(pd->context, &attr, &(struct mlx5dv_qp_init_attr){
		.comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI });
}

static void take_picture(struct picture *picture, struct ibv_device *device, const struct recording *r, bool initiator,
			 uint8_t fill)
{
	struct ibv_context *ctx = ibv_open_device(device);
	CHECK(ctx);
	struct ibv_pd *pd = ibv_alloc_pd(ctx);
	struct ibv_cq *cq = ibv_create_cq(ctx, 127, NULL, NULL, 0);
	CHECK(pd && cq);
	struct ibv_qp *qp = create_qp(pd, cq, initiator);
	CHECK(qp);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state }, IBV_QP_STATE));
	struct poster p = { ibv_qp_to_qp_ex(qp), .region.lkey = KEY, .window = { .rkey = WINDOW, .type = IBV_MW_TYPE_2 } };
	if (initiator)
		CHECK(p.ah = ibv_create_ah(pd, &(struct ibv_ah_attr){
			.dlid = LID, .sl = LEVEL, .port_num = 1, .is_global = r->global, .grh = { gid, .hop_limit = 64 } }));
	if (r->after_bind) {
		post(&p, &(struct request){ BIND, 512, WRITABLE }, 1);
	} else {
		/* An empty send takes one block on both transports. */
		for (uint32_t i = 0; i < r->index; i++)
			post(&p, &(struct request){ SEND }, 1), complete(cq, i, i);
	}
	fill_queue(fill);
	post(&p, r->requests, 4);
	copy_queue(picture);
	CHECK(!p.ah || !ibv_destroy_ah(p.ah));
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(ctx));
}

static void print_section(struct ibv_device *device, const char *name, const struct recording *cases, size_t count)
{
	static struct picture a, b;
	printf(",\n\"%s\": [", name);
	for (const struct recording *r = cases; r < cases + count; r++) {
		take_picture(&a, device, r, cases == dc, FIRST_FILL);
		take_picture(&b, device, r, cases == dc, SECOND_FILL);
		printf("%s\n{\"requests\": [", r == cases ? "" : ",");
		for (const struct request *q = r->requests; q < r->requests + 4 && q->operation; q++) {
			printf("%s{\"op\": \"%s\", \"length\": %u", q == r->requests ? "" : ", ", names[q->operation], q->length);
			if (q->operation == BIND)
				printf(", \"access\": %u", q->access);
			printf(", \"signalled\": %s, \"fence\": %s, \"copied\": %s}", truth[!q->unsignalled], truth[q->fence],
			       truth[q->copied]);
		}
		if (cases == dc)
			printf("], \"global\": %s", truth[r->global]);
		else
			printf("], \"after_bind\": %s", truth[r->after_bind]);
		print_pictures(&a, &b, r->index);
		printf("}");
	}
	printf("\n]");
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	struct ibv_device *device = set_up();
	printf("{\"library\": \"%s\", \"memory\": \"%p\", \"lkey\": %d, \"window\": %d, \"sq_wqebbs\": %d,\n", argv[1], memory, KEY,
	       WINDOW, PAGE / BLOCK);
	printf("\"remote_address\": \"%#lx\", \"rkey\": %d, \"imm\": %d, \"operand\": \"%#lx\", \"compare\": \"%#lx\",\n",
	       remote_address, REMOTE_KEY, IMMEDIATE, operand, compare);
	printf("\"target\": %d, \"access_key\": \"%#lx\", \"lid\": %d, \"sl\": %d, \"hop_limit\": 64", TARGET, access_key, LID, LEVEL);
	print_bytes("gid", gid.raw, gid.raw, 0, sizeof gid);
	print_section(device, "windows", windows, sizeof windows / sizeof *windows);
	print_section(device, "dc", dc, sizeof dc / sizeof *dc);
	printf("}\n");
}
