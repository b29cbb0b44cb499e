/* The C API on a stepped software fabric. AddressSanitizer judges who frees what. */
#include <mlx5_direct.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK(condition) \
	do { \
		if (!(condition)) { \
			fprintf(stderr, "line %d: %s\nlast error: %s\n", __LINE__, #condition, mlx5d_last_error()); \
			exit(1); \
		} \
	} while (0)
#define OK(...) CHECK((__VA_ARGS__) == MLX5D_OK)
#define FAILS(code, words, ...) CHECK((__VA_ARGS__) == MLX5D_##code && strstr(mlx5d_last_error(), words))

enum { BUFFERS = 32, BUFFER_SIZE = 256, DEPTH = 8 };
enum { ANY_ACCESS = MLX5D_ACCESS_REMOTE_WRITE | MLX5D_ACCESS_REMOTE_READ | MLX5D_ACCESS_REMOTE_ATOMIC };
static const int64_t SECOND = 1000000000;

static mlx5d_fabric *fabric;
static struct side {
	mlx5d_card *card;
	mlx5d_device *device;
	mlx5d_pd *pd;
	mlx5d_cq *cq;
	mlx5d_pool *pool;
	mlx5d_qp *qp;
	mlx5d_receiver *receiver;
} a, b;

static void open_side(struct side *s, uint32_t transport, bool shared)
{
	mlx5d_pool_options pool = { .size = sizeof pool, .count = BUFFERS, .buffer_size = BUFFER_SIZE };
	mlx5d_qp_options qp = { .size = sizeof qp, .context = 77, .transport = transport,
				.access = transport == MLX5D_QP_RC ? ANY_ACCESS : 0,
				.send_depth = DEPTH, .receive_depth = DEPTH };
	OK(mlx5d_card_add(fabric, "roce", &s->card));
	OK(mlx5d_card_open(s->card, &s->device));
	OK(mlx5d_pd_create(s->device, &s->pd));
	OK(mlx5d_cq_create(s->device, 64, &s->cq));
	OK(mlx5d_pool_create(s->pd, &pool, &s->pool));
	if (shared) {
		OK(mlx5d_srq_create(s->pd, DEPTH, &s->receiver));
		qp.srq = s->receiver;
	}
	OK(mlx5d_qp_create(s->pd, &qp, s->cq, s->cq, &s->qp, shared ? NULL : &s->receiver));
}

static void begin(uint32_t transport, bool shared)
{
	OK(mlx5d_fabric_create(MLX5D_FABRIC_STEPPED, 1, &fabric));
	open_side(&a, transport, false);
	open_side(&b, transport, shared);
}

static void begin_connected(bool shared)
{
	uint8_t ends[2][MLX5D_ENDPOINT_BYTES];
	begin(MLX5D_QP_RC, shared);
	OK(mlx5d_qp_endpoint(a.qp, ends[0], sizeof *ends));
	OK(mlx5d_qp_endpoint(b.qp, ends[1], sizeof *ends));
	OK(mlx5d_qp_connect(a.qp, ends[1], sizeof *ends));
	OK(mlx5d_qp_connect(b.qp, ends[0], sizeof *ends));
}

/* Closes the fourteen handles in a new order each time. */
static void end(void)
{
	int order[14];
	for (int at = 0; at < 14; at++) {
		int other = rand() % (at + 1);
		order[at] = at;
		order[at] = order[other];
		order[other] = at;
	}
	for (int at = 0; at < 14; at++) {
		struct side *s = order[at] % 2 ? &a : &b;
		switch (order[at] / 2) {
		case 0: OK(mlx5d_card_close(s->card)); break;
		case 1: OK(mlx5d_device_close(s->device)); break;
		case 2: OK(mlx5d_pd_close(s->pd)); break;
		case 3: OK(mlx5d_cq_close(s->cq)); break;
		case 4: OK(mlx5d_pool_close(s->pool)); break;
		case 5: OK(mlx5d_qp_close(s->qp)); break;
		default: OK(mlx5d_receiver_close(s->receiver));
		}
	}
	OK(mlx5d_fabric_check(fabric));
	OK(mlx5d_fabric_close(fabric));
}

static mlx5d_completion next(struct side *s)
{
	mlx5d_completion done;
	OK(mlx5d_cq_wait(s->cq, 60 * SECOND, &done, sizeof done));
	return done;
}

static mlx5d_span take(struct side *s)
{
	mlx5d_span span;
	OK(mlx5d_pool_take(s->pool, &span, 1));
	return span;
}

static size_t available(struct side *s)
{
	size_t count;
	OK(mlx5d_pool_available(s->pool, &count));
	return count;
}

static void handles_close_in_any_order_with_requests_in_flight(void)
{
	for (int round = 0; round < 20; round++) {
		begin_connected(round % 2);
		OK(mlx5d_recv_fill(b.receiver, 0, b.pool, NULL));
		mlx5d_span sent = take(&a), kept = take(&a);
		OK(mlx5d_send(a.qp, 1, &sent));
		OK(mlx5d_buffer_close(kept.buffer));
		if (round % 3)
			OK(mlx5d_fabric_run(fabric));
		end();
	}
}

static int releases;
static void release(void *memory) { releases++, free(memory); }

static void a_burst_writes_reads_and_runs_atomics_on_the_callers_memory(void)
{
	begin_connected(false);
	uint64_t *words = calloc(8, sizeof *words), value = 5, landed[3];
	mlx5d_region *theirs, *ours;
	mlx5d_remote remote;
	uint8_t wire[MLX5D_REMOTE_BYTES];
	OK(mlx5d_region_register(b.pd, words, 64, ANY_ACCESS | MLX5D_ACCESS_LOCAL_WRITE, release, words, &theirs));
	OK(mlx5d_region_create(a.pd, sizeof landed, MLX5D_ACCESS_LOCAL_WRITE, &ours));
	OK(mlx5d_region_remote(theirs, &remote));
	OK(mlx5d_remote_encode(&remote, wire, sizeof wire));
	OK(mlx5d_remote_decode(wire, sizeof wire, &remote));
	OK(mlx5d_recv(b.receiver, 9, &(mlx5d_memory){ .region = theirs, .offset = 32, .len = 8 }));
	OK(mlx5d_recv(b.receiver, 10, &(mlx5d_memory){ .region = theirs, .offset = 32, .len = 8 }));

	mlx5d_request burst[] = {
		{ 0, MLX5D_OP_WRITE, MLX5D_IMMEDIATE, { .bytes = &value, .len = 8 }, remote, .immediate = 3 },
		{ 1, MLX5D_OP_FETCH_ADD, 0, { .region = ours, .len = 8 }, remote, .operand = 2 },
		{ 2, MLX5D_OP_COMPARE_SWAP, 0, { .region = ours, .offset = 8, .len = 8 }, remote, .operand = 11, .compare = 7 },
		{ 3, MLX5D_OP_READ, MLX5D_FENCE, { .region = ours, .offset = 16, .len = 8 }, .remote = remote },
	};
	size_t count;
	mlx5d_completion done[8];
	OK(mlx5d_post(a.qp, burst, sizeof *burst, 4, &count));
	OK(mlx5d_fabric_run(fabric));
	OK(mlx5d_cq_poll(a.cq, done, sizeof *done, 8, &count));
	CHECK(count == 4);
	for (size_t at = 0; at < count; at++)
		CHECK(!done[at].cause && done[at].id == at && done[at].op == burst[at].op && done[at].context == 77);
	OK(mlx5d_region_read(ours, 0, landed, sizeof landed));
	CHECK(landed[0] == 5 && landed[1] == 7 && landed[2] == 11 && words[0] == 11);
	*done = next(&b);
	CHECK(done->op == MLX5D_OP_WRITE_RECEIVED && done->has_immediate && done->immediate == 3);

	/* A receive still uses the memory. */
	OK(mlx5d_region_close(theirs));
	OK(mlx5d_region_close(ours));
	CHECK(releases == 0);
	end();
	CHECK(releases == 1);
}

static void a_run_gives_its_list_back_from_a_pool_in_the_callers_memory(void)
{
	begin_connected(false);
	void *memory = aligned_alloc(4096, 4096);
	mlx5d_pool_options options = { sizeof options, 2, 64, .memory = memory, 4096, release, memory };
	mlx5d_pool *pool;
	mlx5d_region *region;
	mlx5d_list *list;
	mlx5d_remotes *remotes;
	mlx5d_remote places[2];
	mlx5d_span spans[2];
	char landed[2];
	OK(mlx5d_pool_create(a.pd, &options, &pool));
	OK(mlx5d_pool_take(pool, spans, 2));
	OK(mlx5d_pool_close(pool));
	OK(mlx5d_region_create(b.pd, 2, ANY_ACCESS | MLX5D_ACCESS_LOCAL_WRITE, &region));
	OK(mlx5d_list_create(2, &list));
	for (int at = 0; at < 2; at++) {
		OK(mlx5d_list_push(list, &(mlx5d_memory){ .buffer = spans[at].buffer, .len = 1 }));
		OK(mlx5d_region_remote(region, &places[at]));
	}
	OK(mlx5d_remotes_create(places, 2, &remotes));
	OK(mlx5d_remotes_set(remotes, 1, places->address + 1, 1, places->key));
	FAILS(REFUSED, "run", mlx5d_run(a.qp, 0, MLX5D_OP_WRITE, list, NULL));
	for (uint8_t round = 0; round < 2; round++) {
		*spans[0].data = 'a' + round, *spans[1].data = 'x' + round;
		OK(mlx5d_run(a.qp, round, MLX5D_OP_WRITE, list, remotes));
		CHECK(next(&a).list == list);
		OK(mlx5d_region_read(region, 0, landed, 2));
		CHECK(!memcmp(landed, round ? "by" : "ax", 2));
	}
	releases = 0;
	OK(mlx5d_list_close(list));
	OK(mlx5d_remotes_close(remotes));
	OK(mlx5d_region_close(region));
	end();
	CHECK(releases == 1);
}

static void echo(void *qp, uint64_t context, const uint8_t *data, size_t len)
{
	CHECK(context == 77);
	OK(mlx5d_inject(qp, 0, data, len));
}

static void unexpected(void *user, const mlx5d_completion *done)
{
	(void)user, (void)done;
	CHECK(!"a completion that is no message");
}

static void a_server_echoes_in_place_past_its_depth(bool shared)
{
	begin_connected(shared);
	OK(mlx5d_recv_fill(b.receiver, 0, b.pool, NULL));
	for (uint32_t word = 0; word < 4 * DEPTH; word++) {
		size_t count;
		struct pollfd ready = { .events = POLLIN };
		OK(mlx5d_recv(a.receiver, word, &(mlx5d_memory){ .buffer = take(&a).buffer, .offset = 8, .len = 8 }));
		OK(mlx5d_cq_fd(b.cq, &ready.fd));
		OK(mlx5d_cq_arm(b.cq, false));
		OK(mlx5d_inject(a.qp, 0, &word, sizeof word));
		OK(mlx5d_fabric_run(fabric));
		CHECK(poll(&ready, 1, 0) == 1);
		OK(mlx5d_cq_poll_in_place(b.cq, b.receiver, 8, echo, unexpected, b.qp, &count));
		mlx5d_completion reply = next(&a);
		CHECK(count == 1 && reply.id == word && reply.len == 4 && !memcmp(reply.data, &word, 4));
		OK(mlx5d_buffer_close(reply.buffer));
	}
	end();
}

static void a_nop_completes_once_what_was_injected_has_arrived(void)
{
	mlx5d_completion done;
	begin_connected(false);
	OK(mlx5d_inject(a.qp, 1, "last", 4));
	OK(mlx5d_nop(a.qp, 2));
	CHECK(mlx5d_cq_wait(a.cq, SECOND / 100, &done, sizeof done) == MLX5D_TIMED_OUT);
	OK(mlx5d_recv_buffer(b.receiver, 3, take(&b).buffer));
	done = next(&a);
	CHECK(done.id == 2 && done.op == MLX5D_OP_OTHER && done.cause == MLX5D_CAUSE_NONE);
	done = next(&b);
	CHECK(done.len == 4 && !memcmp(done.data, "last", 4));
	OK(mlx5d_buffer_close(done.buffer));
	end();
}

static void a_burst_of_frames_stops_where_the_queue_is_full(void)
{
	begin(MLX5D_QP_RAW_PACKET, false);
	mlx5d_span spans[DEPTH + 2];
	mlx5d_completion done[2 * DEPTH];
	mlx5d_flow *flow;
	size_t posted, count, sent;
	uint8_t frame[64];
	OK(mlx5d_qp_activate(a.qp));
	OK(mlx5d_flow_create(a.qp, MLX5D_FLOW_UDP, "192.0.2.1:5000", &flow));
	OK(mlx5d_card_capture(a.card, true));
	OK(mlx5d_pool_take(a.pool, spans, DEPTH + 2));
	for (int at = 0; at < DEPTH + 2; at++)
		memset(spans[at].data, 2 * at, spans[at].len = 64);
	FAILS(INVALID, "`flags`", mlx5d_send_frames(a.qp, 0, spans, 1, MLX5D_FENCE, &posted));
	/* A frame that is too short or too long ends its burst, and stays the caller's. */
	spans[1].len = 4, spans[3].len = BUFFER_SIZE + 1;
	FAILS(REFUSED, "frame", mlx5d_send_frames(a.qp, 1, spans, DEPTH + 2, 0, &posted));
	CHECK(posted == 1);
	spans[1].len = 64;
	FAILS(INVALID, "257", mlx5d_send_frames(a.qp, 2, spans + 1, DEPTH + 1, MLX5D_CHECKSUMS, &posted));
	CHECK(posted == 2);
	spans[3].len = 64;
	CHECK(mlx5d_send_frames(a.qp, 3, spans + 3, DEPTH - 1, 0, &posted) == MLX5D_FULL && posted == DEPTH - 3);
	OK(mlx5d_spans_close(spans + DEPTH, 2));
	OK(mlx5d_fabric_run(fabric));
	OK(mlx5d_cq_reap(a.cq, done, sizeof *done, 2 * DEPTH, &count, &sent));
	CHECK(count == 0 && sent == 3 && available(&a) == BUFFERS);
	FAILS(INVALID, "64 bytes", mlx5d_card_take_frame(a.card, frame, 10, &count));
	for (int at = 0; at < DEPTH; at++) {
		OK(mlx5d_card_take_frame(a.card, frame, sizeof frame, &count));
		CHECK(count == 64 && frame[63] == 2 * at);
	}
	OK(mlx5d_flow_close(flow));
	end();
}

/* A 64-byte UDP datagram to 239.1.1.1:5000, with no UDP checksum, whose last byte is `mark`. */
static void inject_datagram(uint8_t mark, size_t len)
{
	uint8_t frame[BUFFER_SIZE] = {
		1, 0, 0x5e, 1, 1, 1, 2, 0, 0, 0, 0, 9, 8, 0,
		0x45, 0, 0, 50, 0, 0, 0, 0, 64, 17, 0xc8, 0xae, 192, 0, 2, 10, 239, 1, 1, 1,
		0, 1, 0x13, 0x88, 0, 30, 0, 0, [63] = mark,
	};
	OK(mlx5d_card_inject_frame(a.card, frame, len));
}

static bool is_readable(int fd) { return poll(&(struct pollfd){ .fd = fd, .events = POLLIN }, 1, 0) == 1; }

static void a_frame_queue_fills_an_array_past_its_depth(uint32_t stride, bool compression)
{
	begin(MLX5D_QP_RAW_PACKET, false);
	mlx5d_frame_queue_options options = { sizeof options, 128, .depth = DEPTH, stride, compression };
	mlx5d_frame_queue *queue;
	mlx5d_flow *flow;
	mlx5d_frame frames[DEPTH];
	size_t count;
	uint64_t too_long;
	int fd;
	OK(mlx5d_frame_queue_create(a.device, &options, &queue));
	FAILS(INVALID, "`to` is NULL", mlx5d_frame_queue_flow(queue, MLX5D_FLOW_UDP, NULL, &flow));
	OK(mlx5d_frame_queue_flow(queue, stride ? MLX5D_FLOW_ALL : MLX5D_FLOW_UDP, "239.1.1.1:5000", &flow));
	OK(mlx5d_frame_queue_fd(queue, &fd));
	for (int round = 0; round < 40; round++) {
		OK(mlx5d_frame_queue_arm(queue));
		CHECK(!is_readable(fd));
		for (int at = 0; at < DEPTH; at++)
			inject_datagram(round + at, 64);
		OK(mlx5d_fabric_run(fabric));
		CHECK(is_readable(fd));
		OK(mlx5d_frame_queue_poll(queue, frames, sizeof *frames, DEPTH, &count));
		CHECK(count == DEPTH && !frames[DEPTH - 1].timestamp == compression);
		for (int at = 0; at < DEPTH; at++)
			CHECK(frames[at].len == 64 && frames[at].data[63] == round + at && frames[at].is_verified);
	}
	CHECK(mlx5d_frame_queue_wait(queue, 0) == MLX5D_TIMED_OUT);

	/* A plain queue loses the long frame, and that does not hide the next. */
	inject_datagram(1, BUFFER_SIZE);
	inject_datagram(2, 64);
	OK(mlx5d_fabric_run(fabric));
	OK(mlx5d_frame_queue_wait(queue, SECOND));
	OK(mlx5d_frame_queue_poll(queue, frames, sizeof *frames, 1, &count));
	OK(mlx5d_frame_queue_too_long(queue, &too_long));
	CHECK(count == 1 && frames->data[63] == (stride ? 1 : 2) && too_long == !stride);
	OK(mlx5d_frame_queue_check(queue));
	OK(mlx5d_card_inject(a.card, MLX5D_FAULT_REMOVAL, 0));
	CHECK(mlx5d_frame_queue_check(queue) == MLX5D_DEVICE_REMOVED);
	OK(mlx5d_frame_queue_close(queue));
	OK(mlx5d_flow_close(flow));
	end();
}

static void keep_packet(void *last, const mlx5d_packet *packet)
{
	CHECK(packet->len == 22 && packet->payload[21] == 1);
	*(mlx5d_packet *)last = *packet;
}

static void a_feed_wakes_counts_and_unsubscribes(void)
{
	begin(MLX5D_QP_RAW_PACKET, false);
	mlx5d_feed *feed;
	mlx5d_subscription *subscription;
	mlx5d_clock *clock;
	mlx5d_line_statistics counts;
	mlx5d_packet packet;
	uint64_t arrived, now;
	uint32_t line, event;
	size_t count;
	int fd;
	OK(mlx5d_clock_open(a.device, &clock));
	OK(mlx5d_feed_create(NULL, &feed));
	OK(mlx5d_feed_add_line(feed, a.device, "sim0", &line));
	OK(mlx5d_feed_subscribe(feed, line, "239.1.1.1:5000", "192.0.2.10", 7, &subscription));
	OK(mlx5d_feed_fd(feed, &fd));
	OK(mlx5d_feed_arm(feed));
	CHECK(!is_readable(fd) && mlx5d_feed_wait(feed, 0) == MLX5D_TIMED_OUT);
	inject_datagram(1, 64);
	inject_datagram(2, 64);
	OK(mlx5d_fabric_advance(fabric, SECOND));
	CHECK(is_readable(fd));
	OK(mlx5d_feed_poll(feed, 1, keep_packet, &packet, &count));
	OK(mlx5d_clock_time(clock, packet.timestamp, &arrived));
	FAILS(INVALID, "no stamp", mlx5d_clock_time(clock, 0, &now));
	OK(mlx5d_clock_now(clock, &now));
	CHECK(count == 1 && packet.tag == 7 && llabs((int64_t)(now - arrived) - SECOND) < SECOND / 100);

	OK(mlx5d_feed_unsubscribe(feed, subscription));
	OK(mlx5d_feed_poll(feed, 8, keep_packet, &packet, &count));
	OK(mlx5d_feed_statistics(feed, line, &counts, sizeof counts));
	CHECK(counts.frames == 2 && counts.discards == 1 && !counts.drops && !counts.backlog);
	FAILS(INVALID, "`line`", mlx5d_feed_statistics(feed, line + 1, &counts, sizeof counts));
	OK(mlx5d_card_inject(a.card, MLX5D_FAULT_LINK_DOWN, 0));
	OK(mlx5d_feed_wait(feed, SECOND));
	OK(mlx5d_feed_next_event(feed, &event, &line));
	CHECK(event == MLX5D_EVENT_LINK_DOWN && line == 0);
	OK(mlx5d_feed_close(feed));
	OK(mlx5d_subscription_close(subscription));
	OK(mlx5d_clock_close(clock));
	end();
}

static void devices_and_queues_describe_themselves(void)
{
	begin_connected(true);
	mlx5d_device_info info;
	mlx5d_port_info port;
	mlx5d_queue_memory queue;
	mlx5d_device *device;
	uint32_t number;
	size_t count;
	OK(mlx5d_device_describe(b.device, &info, sizeof info));
	CHECK(info.is_simulated && !strcmp(info.interface_name, "sim1"));
	OK(mlx5d_device_port(b.device, 1, &port, sizeof port));
	CHECK(port.is_active && port.is_ethernet);
	OK(mlx5d_qp_number(b.qp, &number));
	OK(mlx5d_card_queues(b.card, MLX5D_QUEUES_QP, &queue, sizeof queue, 1, &count));
	CHECK(count == 1 && queue.number == number);
	OK(mlx5d_card_queues(b.card, MLX5D_QUEUES_SRQ, &queue, sizeof queue, 1, &count));
	CHECK(count == 1 && queue.entries >= DEPTH);

	/* The host may have cards or not, but a software card is never among them. */
	if (mlx5d_device_list(&info, sizeof info, 1, &count) == MLX5D_OK)
		CHECK(count && strcmp(info.interface_name, "sim0"));
	else
		CHECK(!count && *mlx5d_last_error());
	CHECK(mlx5d_device_open("no-such-card", &device) == MLX5D_NO_DEVICE && !device);
	end();
}

static void a_flush_completes_what_is_unsignalled_and_a_resize_keeps_it(void)
{
	begin_connected(false);
	mlx5d_region *region;
	mlx5d_request read = { 5, MLX5D_OP_READ, MLX5D_UNSIGNALLED, .memory = { .buffer = take(&a).buffer, .len = 4 } };
	mlx5d_completion done;
	mlx5d_span span;
	uint32_t room;
	size_t count;
	bool worked;
	OK(mlx5d_region_create(b.pd, 4, MLX5D_ACCESS_REMOTE_READ, &region));
	OK(mlx5d_region_write(region, 0, "four", 4));
	OK(mlx5d_region_remote(region, &read.remote));
	OK(mlx5d_post(a.qp, &read, sizeof read, 1, NULL));
	OK(mlx5d_qp_room(a.qp, &room));
	OK(mlx5d_fabric_step(fabric, &worked));
	OK(mlx5d_fabric_run(fabric));
	OK(mlx5d_cq_poll(a.cq, &done, sizeof done, 1, &count));
	CHECK(worked && room == DEPTH - 1 && count == 0);
	OK(mlx5d_flush(a.qp));
	OK(mlx5d_fabric_run(fabric));
	CHECK(mlx5d_cq_resize(a.cq, UINT32_MAX) == MLX5D_NO_RESOURCES);
	OK(mlx5d_cq_resize(a.cq, 1000));
	OK(mlx5d_cq_check(a.cq));
	done = next(&a);
	OK(mlx5d_buffer_span(done.buffer, &span));
	CHECK(done.id == 5 && span.len == BUFFER_SIZE && !memcmp(span.data, "four", 4));
	OK(mlx5d_spans_close(&span, 1));
	CHECK(available(&a) == BUFFERS);
	OK(mlx5d_region_close(region));
	end();
}

static void connections_carry_private_data_and_access(void)
{
	begin(MLX5D_QP_RC, false);
	mlx5d_listener *listener;
	mlx5d_route *out, *in;
	mlx5d_link *client, *server, *again;
	mlx5d_region *region;
	mlx5d_request write = { .op = MLX5D_OP_WRITE, .memory = { .bytes = "w", .len = 1 } };
	const uint8_t *data;
	size_t len;
	char peer[64];
	uint16_t port;
	uint32_t event;
	int fd;
	OK(mlx5d_listen(b.pd, "192.0.2.2:7000", &listener));
	OK(mlx5d_listener_port(listener, &port));
	OK(mlx5d_listener_fd(listener, &fd));
	CHECK(port == 7000 && !is_readable(fd));
	CHECK(mlx5d_listener_next(listener, 0, &in) == MLX5D_TIMED_OUT && !in);
	FAILS(INVALID, "cannot resolve", mlx5d_resolve(a.pd, "192.0.2.2", &out));
	OK(mlx5d_resolve(a.pd, " 192.0.2.2:7000\n", &out));
	OK(mlx5d_route_peer_timeout(out, MLX5D_FOREVER));
	OK(mlx5d_route_start(out, a.qp, "hello", 5, &client));
	FAILS(INVALID, "used", mlx5d_route_peer_timeout(out, 1000));
	FAILS(INVALID, "used", mlx5d_route_start(out, a.qp, NULL, 0, &again));
	CHECK(is_readable(fd));
	OK(mlx5d_listener_next(listener, 0, &in));
	OK(mlx5d_route_data(in, &data, &len));
	CHECK(len >= 5 && !memcmp(data, "hello", 5));
	OK(mlx5d_region_create(b.pd, 8, ANY_ACCESS | MLX5D_ACCESS_LOCAL_WRITE, &region));
	OK(mlx5d_region_remote(region, &write.remote));
	OK(mlx5d_route_start(in, b.qp, "yes", 3, &server));
	OK(mlx5d_link_establish(client));
	OK(mlx5d_link_establish(server));
	OK(mlx5d_link_data(client, &data, &len));
	OK(mlx5d_link_peer(client, peer, sizeof peer));
	CHECK(!memcmp(data, "yes", 3) && !strcmp(peer, "192.0.2.2:7000"));
	OK(mlx5d_post(a.qp, &write, sizeof write, 1, NULL));
	CHECK(next(&a).cause == MLX5D_CAUSE_NONE);
	OK(mlx5d_link_close(server));
	OK(mlx5d_fabric_run(fabric));
	OK(mlx5d_link_fd(client, &fd));
	CHECK(is_readable(fd));
	OK(mlx5d_link_next_event(client, &event));
	CHECK(event == MLX5D_EVENT_DISCONNECTED);
	FAILS(DISCONNECTED, "192.0.2.2", mlx5d_link_check(client));
	OK(mlx5d_link_close(client));
	OK(mlx5d_route_close(in));
	OK(mlx5d_route_close(out));
	OK(mlx5d_region_close(region));
	OK(mlx5d_listener_close(listener));
	end();
}

static void tags_match_probe_and_cancel(bool by_address)
{
	begin(MLX5D_QP_RC, false);
	mlx5d_tags *from, *to;
	mlx5d_tag_link *links[2] = { NULL, NULL };
	mlx5d_tag_options options = { .size = sizeof options, .peers = 2 };
	uint64_t peers[2];
	OK(mlx5d_tags_create(a.pd, &options, &from));
	OK(mlx5d_tags_create(b.pd, &options, &to));
	if (by_address) {
		mlx5d_listener *listener;
		mlx5d_route *out, *in;
		OK(mlx5d_listen(b.pd, "192.0.2.2:7000", &listener));
		OK(mlx5d_resolve(a.pd, "192.0.2.2:7000", &out));
		OK(mlx5d_tags_start(from, out, &peers[0], &links[0]));
		OK(mlx5d_listener_next(listener, SECOND, &in));
		OK(mlx5d_tags_start(to, in, &peers[1], &links[1]));
		OK(mlx5d_tag_link_establish(links[0], from));
		OK(mlx5d_tag_link_establish(links[1], to));
		OK(mlx5d_route_close(in));
		OK(mlx5d_route_close(out));
		OK(mlx5d_listener_close(listener));
	} else {
		uint8_t addresses[2][MLX5D_PEER_ADDRESS_BYTES];
		OK(mlx5d_tags_add_peer(from, &peers[0], addresses[0], sizeof *addresses));
		OK(mlx5d_tags_add_peer(to, &peers[1], addresses[1], sizeof *addresses));
		OK(mlx5d_tags_connect(from, peers[0], addresses[1], sizeof *addresses));
		OK(mlx5d_tags_connect(to, peers[1], addresses[0], sizeof *addresses));
	}

	mlx5d_tag_event event;
	mlx5d_tag_receive receive;
	mlx5d_envelope waiting;
	size_t count;
	mlx5d_memory message = { .buffer = take(&a).buffer, .len = 100 };
	uint64_t strangers[] = { 0, 1, peers[1], UINT64_MAX, UINT64_MAX - 1 };
	for (size_t at = 0; at < sizeof strangers / sizeof *strangers; at++)
		FAILS(REFUSED, "peer", mlx5d_tags_send(from, 1, strangers[at], 8, &message));
	int fd;
	OK(mlx5d_tags_fd(to, &fd));
	OK(mlx5d_tags_arm(to));
	OK(mlx5d_tags_send(from, 1, peers[0], 8, &message));
	OK(mlx5d_tags_inject(from, peers[0], 9, "nine", 4));
	OK(mlx5d_fabric_run(fabric));
	CHECK(is_readable(fd));
	OK(mlx5d_tags_recv(to, 2, 0, 9, UINT64_MAX, &(mlx5d_memory){ .buffer = take(&b).buffer, .len = 64 }, NULL));
	OK(mlx5d_tags_wait(from, SECOND, &event, sizeof event));
	CHECK(event.kind == MLX5D_TAG_SENT && event.is_ok && event.buffer == message.buffer);
	OK(mlx5d_buffer_close(event.buffer));
	OK(mlx5d_tags_wait(to, SECOND, &event, sizeof event));
	CHECK(event.id == 2 && event.envelope.peer == peers[1] && !memcmp(event.data, "nine", 4));
	OK(mlx5d_tags_probe(to, peers[1], 0, 0, &waiting));
	CHECK(waiting.tag == 8 && waiting.len == 100);
	OK(mlx5d_tags_recv(to, 3, 0, 5, UINT64_MAX, &(mlx5d_memory){ .buffer = event.buffer, .len = 64 }, &receive));
	OK(mlx5d_tags_cancel(to, &receive));
	OK(mlx5d_tags_poll(to, &event, sizeof event, 1, &count));
	CHECK(count == 1 && event.id == 3);
	FAILS(CANCELLED, "cancel", mlx5d_tag_event_check(&event));
	OK(mlx5d_buffer_close(event.buffer));
	OK(mlx5d_tags_check(to));
	if (by_address) {
		uint32_t news;
		OK(mlx5d_tag_link_close(links[0]));
		OK(mlx5d_fabric_run(fabric));
		OK(mlx5d_tag_link_fd(links[1], &fd));
		CHECK(is_readable(fd));
		OK(mlx5d_tag_link_next_event(links[1], to, &news));
		CHECK(news == MLX5D_EVENT_DISCONNECTED);
	} else {
		OK(mlx5d_tags_finish(from, SECOND));
	}
	OK(mlx5d_tags_remove_peer(to, peers[1]));
	FAILS(REFUSED, "peer", mlx5d_tags_inject(to, peers[1], 9, "nine", 4));
	OK(mlx5d_tags_close(from));
	OK(mlx5d_tags_close(to));
	OK(mlx5d_tag_link_close(links[1]));
	end();
}

static void faults_come_back_as_causes_with_words_and_buffers(void)
{
	begin_connected(false);
	mlx5d_impairment partition = { .size = sizeof partition, .loss = 1 };
	mlx5d_span span = take(&a);
	uint32_t event;
	OK(mlx5d_card_impair(a.card, b.card, &partition));
	OK(mlx5d_send(a.qp, 1, &span));
	mlx5d_completion done = next(&a);
	CHECK(done.cause == MLX5D_CAUSE_RETRIES_EXHAUSTED && done.buffer == span.buffer);
	FAILS(FAILED, "GIDs", mlx5d_completion_check(&done));
	CHECK(mlx5d_qp_check(a.qp) == MLX5D_FAILED);
	OK(mlx5d_buffer_close(done.buffer));
	int fd;
	OK(mlx5d_device_fd(b.device, &fd));
	CHECK(!is_readable(fd));
	OK(mlx5d_card_inject(b.card, MLX5D_FAULT_LINK_DOWN, 0));
	CHECK(is_readable(fd));
	OK(mlx5d_device_next_event(b.device, &event));
	CHECK(event == MLX5D_EVENT_LINK_DOWN);
	mlx5d_pd *pd;
	OK(mlx5d_fabric_fail_command(fabric, 1, 16));
	CHECK(mlx5d_pd_create(a.device, &pd) == MLX5D_SYSTEM && mlx5d_last_errno() == 16 && !pd);
	OK(mlx5d_card_inject(b.card, MLX5D_FAULT_REMOVAL, 0));
	CHECK(mlx5d_device_check(b.device) == MLX5D_DEVICE_REMOVED);
	end();
}

static void bad_arguments_are_errors_and_lose_nothing(void)
{
	begin_connected(false);
	mlx5d_span spans[BUFFERS], span = take(&a);
	mlx5d_completion done;
	mlx5d_qp *qp;
	mlx5d_armed *armed;
	size_t count;
	uint8_t bytes[4096] = { 0 };
	FAILS(INVALID, "`qp` is NULL", mlx5d_send(NULL, 0, &span));
	FAILS(INVALID, "`bytes` is NULL", mlx5d_send_inline(a.qp, 0, NULL, 1));
	FAILS(INVALID, "length", mlx5d_send_inline(a.qp, 0, bytes, SIZE_MAX));
	FAILS(REFUSED, "inline", mlx5d_send_inline(a.qp, 0, bytes, sizeof bytes));
	FAILS(INVALID, "257", mlx5d_send(a.qp, 0, &(mlx5d_span){ .buffer = span.buffer, .len = BUFFER_SIZE + 1 }));
	FAILS(INVALID, "256", mlx5d_recv(a.receiver, 0, &(mlx5d_memory){ .buffer = span.buffer, .offset = SIZE_MAX, .len = 2 }));
	FAILS(INVALID, "inline", mlx5d_recv(a.receiver, 0, &(mlx5d_memory){ .bytes = bytes, .len = 2 }));
	FAILS(INVALID, "only one", mlx5d_recv(a.receiver, 0, &(mlx5d_memory){ .bytes = bytes, .buffer = span.buffer }));
	mlx5d_request request = { .op = 99, .memory = { .buffer = span.buffer, .len = 8 } };
	FAILS(INVALID, "`op`", mlx5d_post(a.qp, &request, sizeof request, 1, NULL));
	request.op = MLX5D_OP_READ, request.flags = MLX5D_IMMEDIATE;
	FAILS(INVALID, "`flags`", mlx5d_post(a.qp, &request, sizeof request, 1, NULL));
	request.flags = 0;
	FAILS(REFUSED, "remote", mlx5d_post(a.qp, &request, sizeof request, 1, NULL));
	request = (mlx5d_request){ .op = MLX5D_OP_SEND, .memory = { .bytes = bytes, .len = 8 } };
	OK(mlx5d_arm(a.qp, &request, sizeof request, &armed));
	FAILS(INVALID, "ends at 9", mlx5d_armed_patch(armed, 1, bytes, 8));
	CHECK(mlx5d_fire(b.qp, armed) == MLX5D_REFUSED);
	OK(mlx5d_armed_close(armed));
	FAILS(INVALID, "sizeof", mlx5d_cq_poll(a.cq, &done, 8, 1, &count));
	FAILS(INVALID, "32 bytes", mlx5d_qp_endpoint(a.qp, bytes, 31));
	FAILS(INVALID, "`fault`", mlx5d_card_inject(a.card, 0, 0));
	FAILS(INVALID, "sizeof", mlx5d_qp_create(a.pd, &(mlx5d_qp_options){ 0 }, a.cq, a.cq, &qp, NULL));
	mlx5d_receiver *receiver = a.receiver;
	FAILS(INVALID, "`pd` is NULL", mlx5d_qp_create(NULL, NULL, a.cq, a.cq, &qp, &receiver));
	mlx5d_subscription *subscription = (mlx5d_subscription *)bytes;
	FAILS(INVALID, "`feed` is NULL", mlx5d_feed_subscribe(NULL, 0, "239.1.1.1:5000", NULL, 0, &subscription));
	CHECK(!qp && !receiver && !subscription);
	FAILS(EMPTY, "pool", mlx5d_pool_take(a.pool, spans, BUFFERS));
	CHECK(available(&a) == BUFFERS - 1);
	OK(mlx5d_buffer_close(span.buffer));
	CHECK(available(&a) == BUFFERS);
	FAILS(INVALID, "`buffer` is NULL", mlx5d_recv_buffer(a.receiver, 0, NULL));
	for (int at = 0; at < DEPTH; at++)
		OK(mlx5d_recv_buffer(a.receiver, 0, take(&a).buffer));
	span = take(&a);
	CHECK(mlx5d_recv_buffer(a.receiver, 0, span.buffer) == MLX5D_FULL);
	OK(mlx5d_buffer_close(span.buffer));
	CHECK(available(&a) == BUFFERS - DEPTH);
	OK(mlx5d_qp_close(NULL));
	end();
}

static void structs_of_older_and_newer_programs_work(void)
{
	begin_connected(false);
	mlx5d_pool *pool;
	/* On the heap, so that a read past its end is caught. */
	size_t *older = malloc(3 * sizeof *older);
	older[0] = 3 * sizeof *older, older[1] = 4, older[2] = 64;
	OK(mlx5d_pool_create(a.pd, (void *)older, &pool));
	OK(mlx5d_pool_close(pool));
	free(older);

	struct { mlx5d_pool_options known; uint64_t newer; } options = { { sizeof options, 4, .buffer_size = 64 }, 0 };
	OK(mlx5d_pool_create(a.pd, &options.known, &pool));
	OK(mlx5d_pool_close(pool));
	options.newer = 1;
	FAILS(INVALID, "upgrade", mlx5d_pool_create(a.pd, &options.known, &pool));

	struct { mlx5d_completion known; uint64_t newer; } done[2] = { { .newer = 1 }, { .newer = 1 } };
	size_t count;
	OK(mlx5d_recv_fill(b.receiver, 0, b.pool, NULL));
	OK(mlx5d_send_inline(a.qp, 1, NULL, 0));
	OK(mlx5d_send_inline(a.qp, 2, NULL, 0));
	OK(mlx5d_fabric_run(fabric));
	OK(mlx5d_cq_poll(a.cq, &done->known, sizeof *done, 2, &count));
	CHECK(count == 2 && done[1].known.id == 2 && !done[0].newer && !done[1].newer);
	end();
}

/* In Rust, a fabric panics at its 128th card. */
static void a_panic_becomes_a_code(void)
{
	mlx5d_card *card;
	OK(mlx5d_fabric_create(MLX5D_FABRIC_NULL, 0, &fabric));
	for (int count = 0; count < 127; count++) {
		OK(mlx5d_card_add(fabric, "roce", &card));
		OK(mlx5d_card_close(card));
	}
	FAILS(PANIC, "at most 127", mlx5d_card_add(fabric, "roce", &card));
	OK(mlx5d_fabric_close(fabric));
}

int main(void)
{
	handles_close_in_any_order_with_requests_in_flight();
	a_burst_writes_reads_and_runs_atomics_on_the_callers_memory();
	a_run_gives_its_list_back_from_a_pool_in_the_callers_memory();
	a_server_echoes_in_place_past_its_depth(false);
	a_server_echoes_in_place_past_its_depth(true);
	a_nop_completes_once_what_was_injected_has_arrived();
	a_burst_of_frames_stops_where_the_queue_is_full();
	for (int mode = 0; mode < 4; mode++)
		a_frame_queue_fills_an_array_past_its_depth(mode & 2 ? 256 : 0, mode & 1);
	a_feed_wakes_counts_and_unsubscribes();
	devices_and_queues_describe_themselves();
	a_flush_completes_what_is_unsignalled_and_a_resize_keeps_it();
	connections_carry_private_data_and_access();
	tags_match_probe_and_cancel(false);
	tags_match_probe_and_cancel(true);
	faults_come_back_as_causes_with_words_and_buffers();
	bad_arguments_are_errors_and_lose_nothing();
	structs_of_older_and_newer_programs_work();
	a_panic_becomes_a_code();
	puts("every check passed");
}
