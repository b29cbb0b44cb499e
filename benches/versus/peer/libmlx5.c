/*
 * libmlx5 in its fastest mode: ibv_wr_* and ibv_start_poll, in a thread domain, on a
 * single-threaded CQ, with MLX5_SINGLE_THREADED=1.
 */
#include "peer.h"
#include <infiniband/tm_types.h>

INLINE void send_inline(uint64_t i, size_t len)
{
	struct ibv_qp_ex *q = A.qpx;
	ibv_wr_start(q);
	q->wr_id = i, q->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(q);
	ibv_wr_set_inline_data(q, A.arg.payload, len);
	CHECK(!ibv_wr_complete(q));
}

/* For a QP that threads share, and that therefore has its locks. */
INLINE void send_locked(uint64_t i)
{
	struct ibv_send_wr wr, *bad;
	struct ibv_sge sge;
	sge.addr = (uintptr_t)A.arg.payload, sge.length = 8;
	wr.wr_id = i, wr.next = NULL, wr.sg_list = &sge, wr.num_sge = 1;
	wr.opcode = IBV_WR_SEND, wr.send_flags = IBV_SEND_SIGNALED | IBV_SEND_INLINE;
	CHECK(!ibv_post_send(A.qp, &wr, &bad));
}

/* n writes, the last one signalled, with one doorbell. */
INLINE void writes(struct ibv_qp_ex *q, uint64_t i, int n)
{
	ibv_wr_start(q);
	for (int k = 0; k < n; k++) {
		q->wr_id = i + k, q->wr_flags = k == n - 1 ? IBV_SEND_SIGNALED : 0;
		ibv_wr_rdma_write(q, A.arg.rkey, A.arg.raddr + i + k);
		ibv_wr_set_sge(q, A.arg.lkey, A.arg.addr + i + k, A.arg.len);
	}
	CHECK(!ibv_wr_complete(q));
}

INLINE void receive(uint64_t i, int srq)
{
	struct ibv_sge sge = { A.arg.addr + i, A.arg.len, A.arg.lkey };
	struct ibv_recv_wr wr, *bad;
	wr.wr_id = i, wr.next = NULL, wr.sg_list = &sge, wr.num_sge = 1;
	CHECK(!(srq ? ibv_post_srq_recv(A.srq, &wr, &bad) : ibv_post_recv(A.qp, &wr, &bad)));
}

INLINE void tag_add(uint64_t i, int signalled)
{
	struct ibv_sge sge = { A.arg.addr + i, A.arg.len, A.arg.lkey };
	struct ibv_ops_wr wr, *bad;
	wr.next = NULL, wr.opcode = IBV_WR_TAG_ADD, wr.flags = signalled ? IBV_OPS_SIGNALED : 0;
	if (signalled)
		wr.wr_id = 0;
	wr.tm.add.recv_wr_id = i, wr.tm.add.sg_list = &sge, wr.tm.add.num_sge = 1;
	wr.tm.add.tag = A.arg.tag + i, wr.tm.add.mask = A.arg.mask;
	CHECK(!ibv_post_srq_ops(A.srq, &wr, &bad));
	A.handle[i] = wr.tm.handle;
}

/* Signalled: the caller has to learn whether the tag matched first. */
INLINE void tag_del(uint64_t i)
{
	struct ibv_ops_wr wr, *bad;
	wr.wr_id = i, wr.next = NULL, wr.opcode = IBV_WR_TAG_DEL, wr.flags = IBV_OPS_SIGNALED;
	wr.tm.handle = A.handle[i];
	CHECK(!ibv_post_srq_ops(A.srq, &wr, &bad));
}

INLINE void tag_sync(void)
{
	struct ibv_ops_wr wr = { .opcode = IBV_WR_TAG_SYNC, .flags = IBV_OPS_SIGNALED }, *bad;
	CHECK(!ibv_post_srq_ops(A.srq, &wr, &bad));
}

INLINE void send_tagged(uint64_t i)
{
	struct ibv_tmh header = { .opcode = IBV_TMH_EAGER, .tag = htobe64(A.arg.tag + i) };
	struct ibv_data_buf parts[] = { { &header, sizeof header }, { A.arg.payload, A.arg.inline_len } };
	struct ibv_qp_ex *q = A.qpx;
	ibv_wr_start(q);
	q->wr_id = i, q->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(q);
	ibv_wr_set_inline_data_list(q, 2, parts);
	CHECK(!ibv_wr_complete(q));
}

/* Reads the status and the id, a receive's length too, and a match's tag too. */
INLINE uint64_t read_result(struct ibv_cq_ex *cq, enum kind kind)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	uint64_t sum = cq->wr_id;
	if (kind != SEND)
		sum += ibv_wc_read_byte_len(cq);
	if (kind == MATCH) {
		struct ibv_wc_tm_info tm;
		ibv_wc_read_tm_info(cq, &tm);
		sum += tm.tag;
	}
	return sum;
}

/* One poll call for up to n CQEs. It returns how many there were. */
INLINE int poll_cq(enum kind kind, int n)
{
	uint64_t sum = 0;
	int got = 0;
	struct ibv_cq_ex *cq = A.cqx;
	struct ibv_poll_cq_attr attr = {};
	if (ibv_start_poll(cq, &attr))
		return 0;
	do
		sum += read_result(cq, kind);
	while (++got < n && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	A.arg.sum += sum;
	return got;
}

/* Polls until the CQ is empty. List operations count for nothing. */
INLINE void poll_all(void)
{
	struct ibv_cq_ex *cq = A.cqx;
	if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}))
		return;
	do {
		enum ibv_wc_opcode opcode = ibv_wc_read_opcode(cq);
		if (opcode == IBV_WC_TM_RECV)
			A.arg.sum += read_result(cq, MATCH);
		else if (opcode == IBV_WC_SEND)
			A.arg.sum += read_result(cq, SEND);
		else
			CHECK(cq->status == IBV_WC_SUCCESS);
	} while (!ibv_next_poll(cq));
	ibv_end_poll(cq);
}

INLINE void send_frames(struct ibv_qp_ex *q, uint64_t i)
{
	ibv_wr_start(q);
	for (int k = 0; k < BURST; k++) {
		q->wr_id = i + k, q->wr_flags = k == BURST - 1 ? IBV_SEND_SIGNALED : 0;
		ibv_wr_send(q);
		ibv_wr_set_sge(q, A.arg.lkey, A.arg.addr + i + k, A.arg.len);
	}
	CHECK(!ibv_wr_complete(q));
}

INLINE void post_frame_buffers(uint64_t i)
{
	struct ibv_recv_wr *bad;
	CHECK(!ibv_post_recv(A.qp, &A.frame_wr[i], &bad));
}

/* Links each burst's receives once, so that posting them again costs the caller nothing. */
INLINE void offer_frames(uint64_t i)
{
	if (A.frame_wr[i].num_sge)
		return;
	for (uint64_t id = i; id < i + BURST; id++) {
		A.frame_sge[id] = (struct ibv_sge){ A.arg.addr + id, A.arg.len, A.arg.lkey };
		A.frame_wr[id] = (struct ibv_recv_wr){ id, id + 1 < i + BURST ? &A.frame_wr[id + 1] : NULL, &A.frame_sge[id], 1 };
	}
	post_frame_buffers(i);
}

LOOP(send_frames, ROUND, BURST, send_frames(A.qpx, i))
LOOP(retire_frames, 1, 1, poll_all())
LOOP(offer_frames, ROUND, BURST, offer_frames(i))
LOOP(recv_frames, ROUND, BURST, CHECK(poll_cq(RECV, BURST) == BURST); post_frame_buffers(i))
LOOP(send_inline8, ROUND, 1, send_inline(i, 8))
LOOP(send_inline_any, ROUND, 1, send_inline(i, A.arg.inline_len))
LOOP(send_shared, ROUND, 1, send_locked(i))
LOOP(write_one, ROUND, 1, writes(A.qpx, i, 1))
LOOP(write_spread, ROUND, 1, writes(A.all_qpx[i * SPREAD], i, 1))
LOOP(write_batch, ROUND, BATCH, writes(A.qpx, i, BATCH))
LOOP(recv, ROUND, 1, receive(i, 0))
LOOP(srq_recv, ROUND, 1, receive(i, 1))
LOOP(tag_add, TAG_ROUND, 1, tag_add(i, 0))
LOOP(tag_del, TAG_ROUND, 1, tag_del(i))
LOOP(tag_sync, 1, 1, tag_sync())
LOOP(tagged_post, BATCH, 1, tag_add(i, i == BATCH - 1); send_tagged(i))
LOOP(tagged_poll, 1, 1, poll_all())
LOOP(poll_send, ROUND, 1, CHECK(poll_cq(SEND, 1) == 1))
LOOP(poll_send_batch, ROUND, BATCH, CHECK(poll_cq(SEND, BATCH) == BATCH))
LOOP(retire_batch, ROUND, BATCH, CHECK(poll_cq(SEND, 1) == 1))
LOOP(poll_recv, ROUND, 1, CHECK(poll_cq(RECV, 1) == 1))
LOOP(poll_recv_batch, ROUND, BATCH, CHECK(poll_cq(RECV, BATCH) == BATCH))
LOOP(poll_srq_recv, ROUND, 1, CHECK(poll_cq(SRQ_RECV, 1) == 1))
LOOP(poll_match, TAG_ROUND, 1, CHECK(poll_cq(MATCH, 1) == 1))
LOOP(poll_empty, ROUND, 1, CHECK(poll_cq(SEND, 1) == 0))
LOOP(drain, 1, 1, poll_all())
