/* libmlx5's side of loops/loans.rs. */
#include "program.h"

/* By the number that a request and its answer carry. Each has a window of its own. */
static struct loan {
	struct ibv_mw window;
	char *buffer;
} loans[MAX_QPS * RUN];

INLINE void consume(char *buffer)
{
	P.sum += first_word(buffer);
	give_back(buffer);
}

HANDLER on_completion(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	enum ibv_wc_opcode opcode = ibv_wc_read_opcode(cq);
	if (opcode == IBV_WC_LOCAL_INV)
		consume((char *)cq->wr_id);
	if (opcode != IBV_WC_RECV)
		return;
	struct connection *c = connection_of(cq->wr_id);
	char *answer = buffer_of(cq->wr_id);
	struct loan *loan = &loans[first_word(answer)];
	post_receive(c->qp, answer, cq->wr_id);
	if (ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_INV && ibv_wc_read_invalidated_rkey(cq) == loan->window.rkey) {
		consume(loan->buffer);
		return;
	}
	struct ibv_qp_ex *q = c->qpx;
	ibv_wr_start(q);
	q->wr_id = (uintptr_t)loan->buffer, q->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_local_inv(q, loan->window.rkey);
	CHECK(!ibv_wr_complete(q));
}

/* libmlx5 reads only a window's key and type, and a region's key, so neither needs the kernel. */
INLINE void lend(struct ibv_qp_ex *q, struct ibv_mr *region, uint64_t number)
{
	struct loan *loan = &loans[number];
	uint32_t key = ibv_inc_rkey(loan->window.rkey);
	loan->buffer = take();
	ibv_wr_start(q);
	q->wr_flags = 0;
	ibv_wr_bind_mw(q, &loan->window, key,
		       &(struct ibv_mw_bind_info){ region, (uintptr_t)loan->buffer, P.len, IBV_ACCESS_REMOTE_WRITE });
	loan->window.rkey = key;
	uint64_t command[] = { number, (uintptr_t)loan->buffer, key };
	/* One signal in each run frees the ring. */
	q->wr_flags = number % RUN == RUN - 1 ? IBV_SEND_SIGNALED : 0;
	ibv_wr_send(q);
	ibv_wr_set_inline_data(q, command, sizeof command);
	CHECK(!ibv_wr_complete(q));
}

__attribute__((constructor)) static void name_windows(void)
{
	for (uint32_t i = 0; i < MAX_QPS * RUN; i++)
		loans[i].window = (struct ibv_mw){ .rkey = (i + 1) << 8, .type = IBV_MW_TYPE_2 };
}

TURN(loan,
	struct ibv_cq_ex *cq = P.cq;
	struct ibv_mr region = { .lkey = P.lkey };
	uint64_t number = 0;
	DRAIN(cq, on_completion(cq));
	EACH_CONNECTION(c)
		for (uint64_t end = number + RUN; number < end; number++)
			lend(c->qpx, &region, number))
