/* libmlx5's side of loops/dc.rs. Each peer has an initiator for good, so it pays for no pool. */
#include "program.h"

static const uint64_t ACCESS_KEY = 0x3132333435363738;

HANDLER on_sent(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	give_back((char *)cq->wr_id);
	P.sum++;
}

TURN(dc_send,
	struct ibv_cq_ex *cq = P.cq;
	DRAIN(cq, on_sent(cq));
	EACH_CONNECTION(c) {
		struct ibv_qp_ex *q = c->qpx;
		struct mlx5dv_qp_ex *direct = mlx5dv_qp_ex_from_ibv_qp_ex(q);
		for (uint64_t id = P.next, end = id + RUN; id < end; id++) {
			char *buffer = take();
			memcpy(buffer, &id, sizeof id);
			ibv_wr_start(q);
			q->wr_id = (uintptr_t)buffer, q->wr_flags = IBV_SEND_SIGNALED;
			ibv_wr_send(q);
			mlx5dv_wr_set_dc_addr(direct, P.ah, P.remote_qp, ACCESS_KEY);
			ibv_wr_set_sge(q, P.lkey, (uintptr_t)buffer, P.len);
			CHECK(!ibv_wr_complete(q));
		}
		P.next += RUN;
	})
