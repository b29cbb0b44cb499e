/* Our side of loops/c_api.rs: the programs of peer/, written against the C API. */
#include <mlx5_direct.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* As in loops/program.rs and workload.rs. */
enum { RUN = 16, BURST = 32, SPARE_BUFFERS = 256, REMOTE_KEY = 0x445566, MAX_QPS = 8 };
#define REMOTE_ADDRESS 0x7f0011223000

#define CHECK(condition) do { if (__builtin_expect(!(condition), 0)) fail(#condition); } while (0)
#define TRY(call) CHECK((call) == MLX5D_OK)
#define HANDLER static __attribute__((noipa)) void

static __attribute__((cold, noreturn)) void fail(const char *what)
{
	fprintf(stderr, "%s: %s\n", what, mlx5d_last_error());
	abort();
}

static struct {
	uint64_t sum, next;
	uint32_t qps;
	mlx5d_card *card;
	mlx5d_cq *cq;
	mlx5d_pool *pool;
	mlx5d_frame_queue *frames;
	mlx5d_receiver *srq;
	mlx5d_remotes *remotes;
	mlx5d_qp *qp[MAX_QPS];
	mlx5d_receiver *receiver[MAX_QPS];
	/* One QP may lag by a turn, so each needs two. */
	mlx5d_list *lists[2 * MAX_QPS];
	size_t free_lists;
} P;

enum receives { NO_RECEIVES, OWN_RECEIVES, SHARED_RECEIVES };

static void open_qps(mlx5d_device *device, bool is_raw, enum receives receives, uint32_t qps, uint32_t depth, uint32_t len)
{
	mlx5d_pd *pd;
	mlx5d_pool_options pool = { .size = sizeof pool, .count = (receives == OWN_RECEIVES ? qps : receives == SHARED_RECEIVES) * depth + SPARE_BUFFERS, .buffer_size = len };

	CHECK(qps <= MAX_QPS);
	P.qps = qps;
	TRY(mlx5d_pd_create(device, &pd));
	TRY(mlx5d_cq_create(device, 2 * depth * qps, &P.cq));
	TRY(mlx5d_pool_create(pd, &pool, &P.pool));
	if (receives == SHARED_RECEIVES)
		TRY(mlx5d_srq_create(pd, depth, &P.srq));
	for (uint32_t at = 0; at < qps; at++) {
		uint8_t end[MLX5D_ENDPOINT_BYTES];
		mlx5d_qp_options options = {
			.size = sizeof options, .context = at, .transport = is_raw ? MLX5D_QP_RAW_PACKET : MLX5D_QP_RC,
			.srq = P.srq, .send_depth = depth, .receive_depth = receives ? depth : 1,
		};
		TRY(mlx5d_qp_create(pd, &options, P.cq, P.cq, &P.qp[at], &P.receiver[at]));
		if (is_raw) {
			TRY(mlx5d_qp_activate(P.qp[at]));
		} else {
			TRY(mlx5d_qp_endpoint(P.qp[at], end, sizeof end));
			TRY(mlx5d_qp_connect(P.qp[at], end, sizeof end));
		}
		if (receives == OWN_RECEIVES)
			TRY(mlx5d_recv_fill(P.receiver[at], 0, P.pool, NULL));
	}
	if (P.srq)
		TRY(mlx5d_recv_fill(P.srq, 0, P.pool, NULL));

	mlx5d_remote places[RUN];
	for (uint64_t at = 0; at < RUN; at++)
		places[at] = (mlx5d_remote){ REMOTE_ADDRESS + at * len, len, REMOTE_KEY };
	TRY(mlx5d_remotes_create(places, RUN, &P.remotes));
	for (; !is_raw && !receives && P.free_lists < 2 * qps; P.free_lists++) {
		TRY(mlx5d_list_create(RUN, &P.lists[P.free_lists]));
		for (uint64_t at = 0; at < RUN; at++) {
			mlx5d_span span;
			TRY(mlx5d_pool_take(P.pool, &span, 1));
			memcpy(span.data, &at, sizeof at);
			TRY(mlx5d_list_push(P.lists[P.free_lists], &(mlx5d_memory){ .buffer = span.buffer, .len = len }));
		}
	}
	TRY(mlx5d_pd_close(pd));
}

void program_open(bool is_raw, enum receives receives, uint32_t qps, uint32_t depth, uint32_t len)
{
	mlx5d_fabric *fabric;
	mlx5d_device *device;
	mlx5d_frame_queue_options frames = { .size = sizeof frames, .max_frame = len, .depth = depth };

	memset(&P, 0, sizeof P);
	TRY(mlx5d_fabric_create(MLX5D_FABRIC_NULL, 0, &fabric));
	TRY(mlx5d_card_add(fabric, is_raw ? "roce" : "ib", &P.card));
	TRY(mlx5d_card_open(P.card, &device));
	if (is_raw && receives)
		TRY(mlx5d_frame_queue_create(device, &frames, &P.frames));
	else
		open_qps(device, is_raw, receives, qps, depth, len);
	TRY(mlx5d_device_close(device));
	TRY(mlx5d_fabric_close(fabric));
}

void program_close(void)
{
	for (uint32_t at = 0; at < P.qps; at++) {
		TRY(mlx5d_qp_close(P.qp[at]));
		TRY(mlx5d_receiver_close(P.receiver[at]));
	}
	while (P.free_lists)
		TRY(mlx5d_list_close(P.lists[--P.free_lists]));
	TRY(mlx5d_frame_queue_close(P.frames));
	TRY(mlx5d_receiver_close(P.srq));
	TRY(mlx5d_remotes_close(P.remotes));
	TRY(mlx5d_pool_close(P.pool));
	TRY(mlx5d_cq_close(P.cq));
	TRY(mlx5d_card_close(P.card));
}

/* Gives one queue as the fields of card.rs's `Queue`, and says whether there is one. */
bool program_queue(uint32_t kind, size_t index, size_t addresses[4], uint32_t numbers[5])
{
	mlx5d_queue_memory all[MAX_QPS], *it = &all[index];
	size_t count;

	TRY(mlx5d_card_queues(P.card, kind, all, sizeof *all, MAX_QPS, &count));
	if (index >= count)
		return false;
	memcpy(addresses, (size_t[]){ it->ring, it->send_ring, it->doorbell_record, it->uar }, 4 * sizeof *addresses);
	memcpy(numbers, (uint32_t[]){ it->entries, it->stride, it->send_entries, it->number, it->user_index }, 5 * sizeof *numbers);
	return true;
}

static inline void read_message(const uint8_t *data, size_t len)
{
	uint64_t word;
	memcpy(&word, data, sizeof word);
	P.sum += len + word;
}

HANDLER on_message(void *user, uint64_t context, const uint8_t *data, size_t len)
{
	read_message(data, len);
	TRY(mlx5d_inject(P.qp[context], 0, data, len));
}

HANDLER on_request(const mlx5d_completion *done)
{
	CHECK(done->cause == MLX5D_CAUSE_NONE);
	read_message(done->data, done->len);
	TRY(mlx5d_inject(P.qp[done->context], 0, done->data, done->len));
	TRY(mlx5d_recv_buffer(P.receiver[done->context], 0, done->buffer));
}

HANDLER on_failure(void *user, const mlx5d_completion *done)
{
	mlx5d_completion_check(done);
	fail("a completion that is no message");
}

HANDLER on_run_done(const mlx5d_completion *done)
{
	CHECK(done->cause == MLX5D_CAUSE_NONE);
	P.lists[P.free_lists++] = done->list;
	P.sum += RUN;
}

uint64_t turn_echo_lean(void)
{
	size_t count;
	TRY(mlx5d_cq_poll_in_place(P.cq, P.srq, SIZE_MAX, on_message, on_failure, NULL, &count));
	return P.sum;
}

uint64_t turn_echo_own(void)
{
	mlx5d_completion done[BURST];
	size_t count;

	do {
		TRY(mlx5d_cq_poll(P.cq, done, sizeof *done, BURST, &count));
		for (size_t at = 0; at < count; at++)
			on_request(&done[at]);
	} while (count);
	return P.sum;
}

uint64_t turn_write_run(void)
{
	mlx5d_completion done[2 * MAX_QPS];
	size_t count;

	do {
		TRY(mlx5d_cq_poll(P.cq, done, sizeof *done, 2 * MAX_QPS, &count));
		for (size_t at = 0; at < count; at++)
			on_run_done(&done[at]);
	} while (count);
	for (uint32_t at = 0; at < P.qps; at++) {
		CHECK(P.free_lists);
		TRY(mlx5d_run(P.qp[at], P.next++, MLX5D_OP_WRITE, P.lists[--P.free_lists], P.remotes));
	}
	return P.sum;
}

uint64_t turn_frames_recv(void)
{
	mlx5d_frame frames[BURST];
	size_t count;

	do {
		TRY(mlx5d_frame_queue_poll(P.frames, frames, sizeof *frames, BURST, &count));
		for (size_t at = 0; at < count; at++)
			read_message(frames[at].data, frames[at].len);
	} while (count);
	return P.sum;
}

/* A burst's id is its length. */
uint64_t turn_frames_send(void)
{
	mlx5d_completion done[2 * MAX_QPS];
	mlx5d_span frames[BURST];
	size_t count;

	do {
		TRY(mlx5d_cq_poll(P.cq, done, sizeof *done, 2 * MAX_QPS, &count));
		for (size_t at = 0; at < count; at++) {
			CHECK(done[at].cause == MLX5D_CAUSE_NONE);
			P.sum += done[at].id;
		}
	} while (count);
	for (uint32_t at = 0; at < P.qps; at++, P.next += BURST) {
		TRY(mlx5d_pool_take(P.pool, frames, BURST));
		for (uint64_t frame = 0, id = P.next; frame < BURST; frame++, id++)
			memcpy(frames[frame].data, &id, sizeof id);
		TRY(mlx5d_send_frames(P.qp[at], BURST, frames, BURST, 0, &count));
	}
	return P.sum;
}
