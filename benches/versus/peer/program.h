/* A typical program on libmlx5, in its fastest mode, with a stack of free buffers. */
#ifndef PROGRAM_H
#define PROGRAM_H
#include "peer.h"
#include <string.h>

/* As in loops/program.rs. */
enum { RUN = 16, SPARE_BUFFERS = 256, QP_TABLE = 4096, REMOTE_KEY = 0x445566, REMOTE_SRQ = 0x778899 };
#define REMOTE_ADDRESS 0x7f0011223000

/* Buffers are aligned to this, so a wr_id can hold a buffer's address and its QP's index. */
enum { MAX_QPS = 64, MAX_INLINE = 64, MAX_BUFFERS = 4096 };

/* It mirrors `Setup`. */
struct setup {
	enum { RC, UD, XRC, RAW_PACKET } transport;
	enum { NO_RECEIVES, OWN_RECEIVES, SHARED_RECEIVES } receives;
	uint32_t qps, depth, len, send_segments, max_inline, loans;
	_Bool own_cqs;
};

struct connection {
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct ibv_cq_ex *send_cq, *receive_cq;
	/* The buffers of unsignalled requests, which no CQE names. */
	uint32_t head, tail;
	char *in_flight[128];
};

extern HIDDEN struct program {
	uint64_t sum, next, remote_address;
	uint32_t qps, len, lkey, rkey, remote_srq, remote_qp, queue_key;
	char **top, *memory;
	struct ibv_cq_ex *cq;
	struct ibv_srq *srq;
	struct ibv_ah *ah;
	uint64_t message[8];
	struct connection connection[MAX_QPS];
	uint8_t qp_table[QP_TABLE];
	char *free[MAX_BUFFERS];
} P;

#define HANDLER static __attribute__((noipa)) void

/* Defines one turn of a program, which `Peer::program` looks up by its name. */
#define TURN(name, ...) uint64_t turn_##name(void) { __VA_ARGS__; return P.sum; }

#define EACH_CONNECTION(c) for (struct connection *c = P.connection; c < P.connection + P.qps; c++)

/* Runs the statement for each CQE, within one start and end of polling. */
#define DRAIN(cq, ...) do { \
	if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){})) \
		break; \
	do { __VA_ARGS__; } while (!ibv_next_poll(cq)); \
	ibv_end_poll(cq); \
} while (0)

INLINE char *take(void)
{
	CHECK(P.top != P.free);
	return *--P.top;
}

INLINE void give_back(char *buffer) { *P.top++ = buffer; }

INLINE uint64_t first_word(const char *bytes)
{
	uint64_t word;
	memcpy(&word, bytes, sizeof word);
	return word;
}

INLINE char *buffer_of(uint64_t wr_id) { return (char *)(wr_id & -(uint64_t)MAX_QPS); }
INLINE struct connection *connection_of(uint64_t wr_id) { return &P.connection[wr_id % MAX_QPS]; }

/* To the SRQ if there is no QP. */
INLINE void post_receive(struct ibv_qp *qp, char *buffer, uint64_t wr_id)
{
	struct ibv_sge sge = { (uintptr_t)buffer, P.len, P.lkey };
	struct ibv_recv_wr wr, *bad;
	wr.wr_id = wr_id, wr.next = NULL, wr.sg_list = &sge, wr.num_sge = 1;
	CHECK(!(qp ? ibv_post_recv(qp, &wr, &bad) : ibv_post_srq_recv(P.srq, &wr, &bad)));
}
#endif
