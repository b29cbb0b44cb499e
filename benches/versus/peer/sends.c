/* libmlx5's side of loops/sends.rs, and of sending frames. */
#include "program.h"

/* How many QPs still send each 64-byte buffer. One thread has them all, so no count is atomic. */
static uint8_t references[MAX_BUFFERS];

INLINE uint8_t *references_of(char *buffer) { return &references[(size_t)(buffer - P.memory) / 64]; }

HANDLER on_inline_sent(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	P.sum++;
}

HANDLER on_sent(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	give_back((char *)cq->wr_id);
	P.sum++;
}

HANDLER on_fetched(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	P.sum += first_word((char *)cq->wr_id);
	give_back((char *)cq->wr_id);
}

/* The wr_id has the offsets of both buffers. */
HANDLER on_list_sent(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	give_back(P.memory + (cq->wr_id >> 32));
	give_back(P.memory + (uint32_t)cq->wr_id);
	P.sum++;
}

HANDLER on_copy_sent(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	if (!--*references_of((char *)cq->wr_id))
		give_back((char *)cq->wr_id);
	P.sum++;
}

/* One CQE ends `count` requests of the connection in its wr_id. */
INLINE void retire(struct ibv_cq_ex *cq, int count, int has_data)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	struct connection *c = (struct connection *)cq->wr_id;
	char **run = &c->in_flight[c->tail % 128], **top = P.top;
	uint64_t sum = has_data ? 0 : count;
	for (int k = 0; k < count; k++) {
		sum += has_data ? first_word(run[k]) : 0;
		*top++ = run[k];
	}
	c->tail += count, P.top = top, P.sum += sum;
}

HANDLER on_writes_done(struct ibv_cq_ex *cq) { retire(cq, RUN, 0); }
HANDLER on_reads_done(struct ibv_cq_ex *cq) { retire(cq, RUN, 1); }

HANDLER on_run_done(struct ibv_cq_ex *cq)
{
	CHECK(cq->status == IBV_WC_SUCCESS);
	P.sum += RUN;
}

INLINE char *numbered(uint64_t id)
{
	char *buffer = take();
	memcpy(buffer, &id, sizeof id);
	return buffer;
}

INLINE uint64_t remote(uint64_t id) { return P.remote_address + id % RUN * P.len; }

INLINE void set_buffer(struct ibv_qp_ex *q, char *buffer) { ibv_wr_set_sge(q, P.lkey, (uintptr_t)buffer, P.len); }

/* Begins a request that no CQE may name, and signals the last of each `count`. */
INLINE char *remember(struct connection *c, uint64_t id, int count, char *buffer)
{
	c->qpx->wr_id = (uintptr_t)c, c->qpx->wr_flags = id % count == count - 1u ? IBV_SEND_SIGNALED : 0;
	return c->in_flight[c->head++ % 128] = buffer;
}

INLINE char *signalled(struct ibv_qp_ex *q, char *buffer)
{
	q->wr_id = (uintptr_t)buffer, q->wr_flags = IBV_SEND_SIGNALED;
	return buffer;
}

/* A turn that reaps, and then gives each QP `q` a run of requests, each with its own doorbell. */
#define SINGLY(name, handler, ...) TURN(name, \
	struct ibv_cq_ex *cq = P.cq; \
	DRAIN(cq, handler(cq)); \
	EACH_CONNECTION(c) { \
		struct ibv_qp_ex *q = c->qpx; \
		for (uint64_t id = P.next, end = id + RUN; id < end; id++) { \
			ibv_wr_start(q); \
			__VA_ARGS__; \
			CHECK(!ibv_wr_complete(q)); \
		} \
		P.next += RUN; \
	})

/* The same with one doorbell for each `count`. */
#define BATCHED(name, count, reap, ...) TURN(name, \
	struct ibv_cq_ex *cq = P.cq; \
	DRAIN(cq, reap); \
	EACH_CONNECTION(c) { \
		struct ibv_qp_ex *q = c->qpx; \
		ibv_wr_start(q); \
		for (uint64_t id = P.next, end = id + count; id < end; id++) { \
			__VA_ARGS__; \
		} \
		CHECK(!ibv_wr_complete(q)); \
		P.next += count; \
	})

SINGLY(send_buffer, on_sent,
	char *buffer = signalled(q, numbered(id));
	ibv_wr_send(q);
	set_buffer(q, buffer))

SINGLY(send_inline, on_inline_sent,
	P.message[0] = q->wr_id = id, q->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(q);
	ibv_wr_set_inline_data(q, P.message, P.len))

SINGLY(write_4k, on_writes_done,
	char *buffer = remember(c, id, RUN, numbered(id));
	ibv_wr_rdma_write(q, P.rkey, remote(id));
	set_buffer(q, buffer))

SINGLY(read_4k, on_reads_done,
	char *buffer = remember(c, id, RUN, take());
	ibv_wr_rdma_read(q, P.rkey, remote(id));
	set_buffer(q, buffer))

SINGLY(write_imm, on_sent,
	char *buffer = signalled(q, numbered(id));
	ibv_wr_rdma_write_imm(q, P.rkey, remote(id), htobe32(id));
	set_buffer(q, buffer))

SINGLY(send_list, on_list_sent,
	char *first = numbered(id), *second = take();
	struct ibv_sge pieces[] = { { (uintptr_t)first, P.len, P.lkey }, { (uintptr_t)second, P.len, P.lkey } };
	q->wr_id = (first - P.memory) << 32 | (second - P.memory), q->wr_flags = IBV_SEND_SIGNALED;
	ibv_wr_send(q);
	ibv_wr_set_sge_list(q, 2, pieces))

SINGLY(ud_send, on_sent,
	char *buffer = signalled(q, numbered(id));
	ibv_wr_send(q);
	ibv_wr_set_ud_addr(q, P.ah, P.remote_qp, P.queue_key);
	set_buffer(q, buffer))

SINGLY(xrc_send, on_sent,
	char *buffer = signalled(q, numbered(id));
	ibv_wr_send(q);
	ibv_wr_set_xrc_srqn(q, P.remote_srq);
	set_buffer(q, buffer))

SINGLY(fetch_add, on_fetched,
	char *buffer = signalled(q, take());
	ibv_wr_atomic_fetch_add(q, P.rkey, remote(id), id);
	set_buffer(q, buffer))

BATCHED(write_many, RUN, on_writes_done(cq),
	char *buffer = remember(c, id, RUN, numbered(id));
	ibv_wr_rdma_write(q, P.rkey, remote(id));
	set_buffer(q, buffer))

/* Every run writes the same 16 buffers, so none is taken or given back. */
BATCHED(write_run, RUN, on_run_done(cq),
	q->wr_id = id, q->wr_flags = id == end - 1 ? IBV_SEND_SIGNALED : 0;
	ibv_wr_rdma_write(q, P.rkey, remote(id));
	set_buffer(q, P.free[id % RUN]))

BATCHED(frames_send, BURST, retire(cq, BURST, 0),
	char *buffer = remember(c, id, BURST, numbered(id));
	ibv_wr_send(q);
	set_buffer(q, buffer))

TURN(send_copies,
	struct ibv_cq_ex *cq = P.cq;
	DRAIN(cq, on_copy_sent(cq));
	for (uint64_t id = P.next, end = id + RUN; id < end; id++) {
		char *buffer = numbered(id);
		*references_of(buffer) = P.qps;
		EACH_CONNECTION(c) {
			struct ibv_qp_ex *q = c->qpx;
			ibv_wr_start(q);
			signalled(q, buffer);
			ibv_wr_send(q);
			set_buffer(q, buffer);
			CHECK(!ibv_wr_complete(q));
		}
	}
	P.next += RUN)
