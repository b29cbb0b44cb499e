/*
 * The floor: hand-written C on the bare rings, with libmlx5's fences, no safety and no error path.
 * It has one QP on its CQ, one segment in a request, and one block in a WQE.
 */
#define COLUMN floor
#include "peer.h"

enum { TM_APP = 1, TM_CONSUMED_MSG = 0xa, TM_REMOVE = 6, SLOTS = 1024 };

#define barrier() asm volatile("" ::: "memory")

typedef uint64_t v16 __attribute__((vector_size(16), may_alias));
typedef volatile uint64_t u64 __attribute__((may_alias));
typedef volatile uint32_t u32 __attribute__((may_alias));

static struct rings {
	v16 *sq, *rq, *srq;
	struct mlx5_cqe64 *cq;
	volatile uint32_t *db, *cq_db, *srq_db;
	uintptr_t bf, bf_size;
	uint32_t qpn_be, sq_pi, sq_ci, sq_mask, rq_pi, rq_ci, rq_mask, cq_ci, cq_mask, cq_log;
	uint32_t srq_pi, srq_head, srq_tail, tag_head, tag_tail;
	uint16_t tag_next[TAGS + 1];
	uint64_t sq_id[SLOTS], rq_id[SLOTS], tag_id[TAGS + 1];
} R;

/* mlx5dv does not show an SRQ's command QP, so the row's own QP serves as one. */
void floor_attach(void)
{
	struct mlx5dv_qp qp = {};
	struct mlx5dv_cq cq = {};
	struct mlx5dv_srq srq = {};
	struct mlx5dv_obj obj = { .qp = { A.qp, &qp }, .cq = { A.cq, &cq }, .srq = { A.srq, &srq } };
	CHECK(!mlx5dv_init_obj(&obj, MLX5DV_OBJ_QP | MLX5DV_OBJ_CQ | (A.srq ? MLX5DV_OBJ_SRQ : 0)));
	CHECK(qp.bf.size && qp.sq.wqe_cnt <= SLOTS);
	R = (struct rings){ .sq = qp.sq.buf, .rq = qp.rq.buf, .srq = srq.buf, .cq = cq.buf,
		.db = qp.dbrec, .cq_db = cq.dbrec, .srq_db = srq.dbrec,
		.bf = (uintptr_t)qp.bf.reg, .bf_size = qp.bf.size, .qpn_be = htobe32(A.qp->qp_num << 8),
		.sq_mask = qp.sq.wqe_cnt - 1, .rq_mask = qp.rq.wqe_cnt - 1, .cq_mask = cq.cqe_cnt - 1,
		.cq_log = __builtin_ctz(cq.cqe_cnt), .srq_head = srq.head, .srq_tail = srq.tail, .tag_tail = TAGS };
	for (int i = 0; i < TAGS; i++)
		R.tag_next[i] = i + 1;
}

INLINE v16 control(uint32_t pi, int opcode, int ds, int flags)
{
	return (v16){ htobe32((pi & 0xffff) << 8 | opcode) | (uint64_t)(R.qpn_be | ds << 24) << 32,
		      (uint64_t)flags << 24 };
}

INLINE v16 segment(uint64_t addr)
{
	return (v16){ htobe64((uint64_t)A.arg.len << 32 | A.arg.lkey), htobe64(addr) };
}

INLINE void put_segment(v16 *to, uint64_t addr)
{
	((u32 *)to)[0] = htobe32(A.arg.len), ((u32 *)to)[1] = htobe32(A.arg.lkey), ((u64 *)to)[1] = htobe64(addr);
}

INLINE v16 remote(uint64_t i) { return (v16){ htobe64(A.arg.raddr + i), htobe32(A.arg.rkey) }; }

/* The doorbell record, then either the whole WQE (BlueFlame) or its first 8 bytes. */
INLINE void ring(uint32_t pi, int blueflame, v16 a, v16 b, v16 c, v16 d)
{
	R.sq_pi = pi;
	barrier();
	R.db[MLX5_SND_DBR] = htobe32(pi & 0xffff);
	asm volatile("sfence" ::: "memory");
	uintptr_t reg = R.bf;
	if (blueflame) {
		volatile v16 *p = (v16 *)reg;
		p[0] = a, p[1] = b, p[2] = c, p[3] = d;
	} else {
		*(volatile uint64_t *)reg = a[0];
	}
	asm volatile("sfence" ::: "memory");
	R.bf = reg ^ R.bf_size;
}

INLINE void post(uint64_t id, int opcode, int ds, int flags, v16 b, v16 c, v16 d)
{
	uint32_t pi = R.sq_pi, slot = pi & R.sq_mask;
	CHECK((uint16_t)(pi - R.sq_ci) <= R.sq_mask);
	v16 *w = R.sq + 4 * (size_t)slot, a = control(pi, opcode, ds, flags);
	w[0] = a, w[1] = b;
	if (ds > 2)
		w[2] = c;
	if (ds > 3)
		w[3] = d;
	R.sq_id[slot] = id;
	ring(pi + 1, 1, a, b, c, d);
}

INLINE void send_inline8(uint64_t i)
{
	v16 data = { htobe32(MLX5_INLINE_SEG | 8) | A.arg.payload[0] << 32, A.arg.payload[0] >> 32 };
	post(i, MLX5_OPCODE_SEND, 2, MLX5_WQE_CTRL_CQ_UPDATE, data, (v16){}, (v16){});
}

INLINE void write_one(uint64_t i)
{
	post(i, MLX5_OPCODE_RDMA_WRITE, 3, MLX5_WQE_CTRL_CQ_UPDATE, remote(i), segment(A.arg.addr + i), (v16){});
}

INLINE void write_batch(uint64_t i)
{
	uint32_t pi = R.sq_pi, mask = R.sq_mask, qpn_ds = R.qpn_be | 3 << 24;
	uint64_t addr = A.arg.addr, raddr = A.arg.raddr, rkey = remote(0)[1], len_lkey = segment(0)[0];
	u64 *sq = (u64 *)R.sq, *w = sq;
	CHECK((uint16_t)(pi + BATCH - 1 - R.sq_ci) <= mask);
	for (int k = 0; k < BATCH; k++, pi++) {
		w = sq + 8 * (size_t)(pi & mask);
		((u32 *)w)[0] = htobe32((pi & 0xffff) << 8 | MLX5_OPCODE_RDMA_WRITE);
		((u32 *)w)[1] = qpn_ds, w[1] = 0;
		w[2] = htobe64(raddr + i + k), w[3] = rkey;
		w[4] = len_lkey, w[5] = htobe64(addr + i + k);
		R.sq_id[pi & mask] = i + k;
	}
	((volatile uint8_t *)w)[11] = MLX5_WQE_CTRL_CQ_UPDATE;
	ring(pi, 0, (v16){ w[0] }, (v16){}, (v16){}, (v16){});
}

INLINE void receive(uint64_t i)
{
	uint32_t pi = R.rq_pi, slot = pi & R.rq_mask;
	CHECK(pi - R.rq_ci <= R.rq_mask);
	put_segment(R.rq + slot, A.arg.addr + i);
	R.rq_id[slot] = i;
	R.rq_pi = ++pi;
	barrier();
	R.db[MLX5_RCV_DBR] = htobe32(pi & 0xffff);
}

INLINE void srq_receive(uint64_t i)
{
	uint32_t head = R.srq_head;
	CHECK(head != R.srq_tail);
	v16 *w = R.srq + 2 * (size_t)head;
	R.srq_head = be16toh(((struct mlx5_wqe_srq_next_seg *)w)->next_wqe_index);
	put_segment(w + 1, A.arg.addr + i);
	R.rq_id[head] = i;
	uint32_t pi = ++R.srq_pi;
	barrier();
	*R.srq_db = htobe32(pi & 0xffff);
}

INLINE void tag_add(uint64_t i)
{
	uint32_t h = R.tag_head, next = R.tag_next[h];
	CHECK(h != R.tag_tail);
	R.tag_head = next, R.tag_id[h] = i, A.handle[i] = h;
	post(i, MLX5_OPCODE_TAG_MATCHING, 4, 0, (v16){ 0x10 | (uint64_t)htobe16(next) << 16 },
	     (v16){ htobe64(A.arg.tag + i), htobe64(A.arg.mask) }, segment(A.arg.addr + i));
}

INLINE void tag_signalled(uint64_t i, int opcode, uint32_t handle)
{
	post(i, MLX5_OPCODE_TAG_MATCHING, 3, 0, (v16){ (0x8000 | opcode) | (uint64_t)htobe16(handle) << 16 },
	     (v16){}, (v16){});
}

INLINE void free_tag(uint32_t h) { R.tag_next[R.tag_tail] = h, R.tag_tail = h; }

/* NULL if the CQ is empty. Errors and data in the CQE would take a slow path. */
INLINE struct mlx5_cqe64 *next_cqe(uint32_t ci, int opcode)
{
	struct mlx5_cqe64 *c = R.cq + (ci & R.cq_mask);
	uint8_t v = *(volatile uint8_t *)&c->op_own ^ (ci >> R.cq_log & 1);
	if (v & 1)
		return NULL;
	if (v != opcode << 4) {
		CHECK(v >> 4 == MLX5_CQE_INVALID);
		return NULL;
	}
	asm volatile("lfence" ::: "memory");
	return c;
}

INLINE int poll_cq(enum kind kind, int n)
{
	uint64_t sum = 0;
	int got = 0;
	uint32_t ci = R.cq_ci;
	for (struct mlx5_cqe64 *c; got < n; got++, ci++) {
		if (!(c = next_cqe(ci, kind == SEND ? MLX5_CQE_REQ : MLX5_CQE_RESP_SEND)))
			break;
		uint32_t counter = be16toh(c->wqe_counter);
		if (kind == SEND) {
			sum += R.sq_id[counter & R.sq_mask];
			R.sq_ci = counter + 1;
			continue;
		}
		sum += be32toh(c->byte_cnt);
		if (kind == RECV) {
			sum += R.rq_id[R.rq_ci++ & R.rq_mask];
		} else if (kind == SRQ_RECV) {
			sum += R.rq_id[counter];
			((struct mlx5_wqe_srq_next_seg *)(R.srq + 2 * (size_t)R.srq_tail))->next_wqe_index = c->wqe_counter;
			R.srq_tail = counter;
		} else {
			uint32_t h = be16toh(c->app_info);
			CHECK(c->app == TM_APP && c->app_op == TM_CONSUMED_MSG);
			sum += R.tag_id[h] + be64toh(c->tmh.tag);
			free_tag(h);
		}
	}
	if (!got) {
		barrier();
		return 0;
	}
	R.cq_ci = ci;
	barrier();
	*R.cq_db = htobe32(ci & 0xffffff);
	A.arg.sum += sum;
	return got;
}

/* Takes the CQEs of list operations. It is never measured. */
INLINE void drain(void)
{
	int removed = 0;
	for (struct mlx5_cqe64 *c; (c = next_cqe(R.cq_ci, MLX5_CQE_NO_PACKET)); R.cq_ci++)
		if (c->app_op == TM_REMOVE)
			free_tag(A.handle[removed++]);
	R.sq_ci = R.sq_pi;
	*R.cq_db = htobe32(R.cq_ci & 0xffffff);
}

LOOP(send_inline8, ROUND, 1, send_inline8(i))
LOOP(write_one, ROUND, 1, write_one(i))
LOOP(write_batch, ROUND, BATCH, write_batch(i))
LOOP(recv, ROUND, 1, receive(i))
LOOP(srq_recv, ROUND, 1, srq_receive(i))
LOOP(tag_add, TAG_ROUND, 1, tag_add(i))
LOOP(tag_del, TAG_ROUND, 1, tag_signalled(i, 0x20, A.handle[i]))
LOOP(tag_sync, 1, 1, tag_signalled(i, 0, 0))
LOOP(poll_send, ROUND, 1, CHECK(poll_cq(SEND, 1) == 1))
LOOP(poll_send_batch, ROUND, BATCH, CHECK(poll_cq(SEND, BATCH) == BATCH))
LOOP(retire_batch, ROUND, BATCH, CHECK(poll_cq(SEND, 1) == 1))
LOOP(poll_recv, ROUND, 1, CHECK(poll_cq(RECV, 1) == 1))
LOOP(poll_recv_batch, ROUND, BATCH, CHECK(poll_cq(RECV, BATCH) == BATCH))
LOOP(poll_srq_recv, ROUND, 1, CHECK(poll_cq(SRQ_RECV, 1) == 1))
LOOP(poll_match, TAG_ROUND, 1, CHECK(poll_cq(MATCH, 1) == 1))
LOOP(poll_empty, ROUND, 1, CHECK(poll_cq(SEND, 1) == 0))
LOOP(drain, 1, 1, drain())
