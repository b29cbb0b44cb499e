/* What libmlx5's loops and their set-up share. */
#ifndef PEER_H
#define PEER_H
#define _GNU_SOURCE
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>

#include "null_device.h"

/* As in workload.rs. */
enum { ROUND = 128, BATCH = 16, BURST = 32, TAG_ROUND = 64, TAGS = 127, SPREAD = 7 };

#define HIDDEN __attribute__((visibility("hidden")))
#define INLINE static inline __attribute__((always_inline))
#define CHECK(x) do { if (__builtin_expect(!(x), 0)) die(#x, __FILE__, __LINE__); } while (0)

/* Defines what peer.rs looks up as libmlx5_name. */
#define LOOP(name, count, step, ...) \
	void libmlx5_##name(void) { for (uint64_t i = 0; i < count; i += step) { __VA_ARGS__; } }

/* These mirror `Arguments` and `Shape` in workload.rs. */
struct arguments {
	uint64_t addr, raddr, tag, mask, sum;
	uint32_t lkey, rkey, len, inline_len;
	uint64_t payload[8];
};

struct shape {
	enum { OWN, SHARED, TAGGED, ENDPOINT } receives;
	uint32_t queue_pairs, depth, inline_len;
	enum link link;
	_Bool shared_sender;
};

/* It lives in memory, so every loop loads its arguments on every operation. */
extern HIDDEN struct app {
	struct arguments arg;
	struct ibv_cq *cq;
	struct ibv_cq_ex *cqx;
	struct ibv_qp *qp;
	struct ibv_qp_ex *qpx;
	struct ibv_srq *srq;
	uint32_t handle[TAG_ROUND];
	struct ibv_qp_ex *all_qpx[MAX_QUEUES];
	struct ibv_recv_wr frame_wr[ROUND];
	struct ibv_sge frame_sge[ROUND];
} A;

enum kind { SEND, RECV, SRQ_RECV, MATCH };

HIDDEN __attribute__((noreturn, cold)) void die(const char *what, const char *file, int line);

/* It mirrors `Mode` in peer.rs. */
enum mode { FASTEST, LOCKED };

/* The open device. `parent` has the thread domain, in the fastest mode. */
extern HIDDEN struct device {
	struct ibv_context *ctx;
	struct ibv_pd *pd, *parent;
	struct ibv_td *td;
} D;

HIDDEN void open_device(enum mode mode, const char *sysfs);
HIDDEN void close_device(void);
HIDDEN void make_ready(struct ibv_qp *qp);
#endif
