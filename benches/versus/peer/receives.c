/* libmlx5's side of loops/receives.rs and loops/echo.rs, and of receiving frames. */
#include "program.h"

enum { UD_HEADER = 40 };

INLINE enum ibv_wc_opcode opcode_of_success(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	return ibv_wc_read_opcode(cq);
}

/* Gives the message's length. */
INLINE uint32_t read_message(struct ibv_cq_ex *cq, uint32_t header)
{
	uint32_t len = ibv_wc_read_byte_len(cq) - header;
	P.sum += len + first_word(buffer_of(cq->wr_id) + header);
	return len;
}

INLINE void post_again(uint64_t wr_id)
{
	struct ibv_qp *qp = connection_of(wr_id)->qp;
	if (!qp)
		__builtin_unreachable();
	post_receive(qp, buffer_of(wr_id), wr_id);
}

INLINE void reply_inline(struct ibv_qp_ex *q, char *message, uint32_t len, unsigned flags)
{
	ibv_wr_start(q);
	q->wr_id = 0, q->wr_flags = flags;
	ibv_wr_send(q);
	ibv_wr_set_inline_data(q, message, len);
	CHECK(!ibv_wr_complete(q));
}

HANDLER on_message(struct ibv_cq_ex *cq)
{
	CHECK(opcode_of_success(cq) == IBV_WC_RECV);
	read_message(cq, 0);
	post_again(cq->wr_id);
}

HANDLER on_datagram(struct ibv_cq_ex *cq)
{
	CHECK(opcode_of_success(cq) == IBV_WC_RECV);
	read_message(cq, UD_HEADER);
	post_again(cq->wr_id);
}

HANDLER on_write(struct ibv_cq_ex *cq)
{
	CHECK(opcode_of_success(cq) == IBV_WC_RECV_RDMA_WITH_IMM);
	P.sum += ibv_wc_read_byte_len(cq) + be32toh(ibv_wc_read_imm_data(cq));
	post_again(cq->wr_id);
}

HANDLER on_completion(struct connection *c, struct ibv_cq_ex *cq)
{
	char *buffer = buffer_of(cq->wr_id);
	if (opcode_of_success(cq) != IBV_WC_RECV) {
		if (buffer)
			give_back(buffer);
		return;
	}
	uint32_t len = read_message(cq, 0);
	struct ibv_qp_ex *q = c->qpx;
	if (len <= MAX_INLINE) {
		reply_inline(q, buffer, len, IBV_SEND_SIGNALED);
	} else {
		ibv_wr_start(q);
		q->wr_id = (uintptr_t)buffer, q->wr_flags = IBV_SEND_SIGNALED;
		ibv_wr_send(q);
		ibv_wr_set_sge(q, P.lkey, (uintptr_t)buffer, len);
		CHECK(!ibv_wr_complete(q));
		buffer = take();
	}
	post_receive(c->qp, buffer, (uintptr_t)buffer);
}

HANDLER on_shared_completion(struct ibv_cq_ex *cq)
{
	if (opcode_of_success(cq) != IBV_WC_RECV)
		return;
	struct connection *c = &P.connection[P.qp_table[ibv_wc_read_qp_num(cq) % QP_TABLE]];
	reply_inline(c->qpx, (char *)cq->wr_id, read_message(cq, 0), IBV_SEND_SIGNALED);
	post_receive(NULL, (char *)cq->wr_id, cq->wr_id);
}

/* It signals one reply in 64, only to free the send queue, and knows those CQEs by their wr_id. */
HANDLER on_lean_completion(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	uint64_t wr_id = cq->wr_id;
	if (!wr_id)
		return;
	struct connection *c = &P.connection[P.qp_table[ibv_wc_read_qp_num(cq) % QP_TABLE]];
	reply_inline(c->qpx, (char *)wr_id, read_message(cq, 0), ++c->head % 64 ? 0 : IBV_SEND_SIGNALED);
	post_receive(NULL, (char *)wr_id, wr_id);
}

/* The same, where each QP has its own receive queue. */
HANDLER on_own_lean_completion(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	uint64_t wr_id = cq->wr_id;
	if (!wr_id)
		return;
	struct connection *c = connection_of(wr_id);
	reply_inline(c->qpx, buffer_of(wr_id), read_message(cq, 0), ++c->head % 64 ? 0 : IBV_SEND_SIGNALED);
	post_again(wr_id);
}

/* Reads up to a burst of frames, posts their buffers again in one call, and says how many. */
INLINE int receive_burst(struct ibv_cq_ex *cq)
{
	static struct ibv_sge sge[BURST];
	static struct ibv_recv_wr wr[BURST];
	struct ibv_recv_wr *bad;
	int count = 0;
	if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}))
		return 0;
	do {
		CHECK(cq->status == IBV_WC_SUCCESS);
		read_message(cq, 0);
		sge[count] = (struct ibv_sge){ cq->wr_id, P.len, P.lkey };
		wr[count] = (struct ibv_recv_wr){ cq->wr_id, &wr[count + 1], &sge[count], 1 };
	} while (++count < BURST && !ibv_next_poll(cq));
	ibv_end_poll(cq);
	wr[count - 1].next = NULL;
	CHECK(!ibv_post_recv(P.connection[0].qp, wr, &bad));
	return count;
}

#define SERVE(name, handler) TURN(name, struct ibv_cq_ex *cq = P.cq; DRAIN(cq, handler(cq)))

SERVE(recv, on_message)
SERVE(ud_recv, on_datagram)
SERVE(recv_imm, on_write)
SERVE(echo_srq, on_shared_completion)
SERVE(echo_lean, on_lean_completion)
SERVE(echo_own, on_own_lean_completion)

TURN(echo, EACH_CONNECTION(c) {
	struct ibv_cq_ex *sends = c->send_cq, *receives = c->receive_cq;
	DRAIN(sends, on_completion(c, sends));
	DRAIN(receives, on_completion(c, receives));
})

TURN(frames_recv, while (receive_burst(P.cq)))
