/*
 * Prints tests/data/frames.json: the bytes that libmlx5 writes to send Ethernet frames, on the
 * benchmark's null device. record.sh builds and runs it.
 */
#define _GNU_SOURCE
#include "picture.h"

enum { GAP = 5 };

struct frames {
	uint32_t pieces[4]; /* Their lengths, up to a zero. Each starts GAP bytes past the last. */
	bool copied, checksums, unsignalled;
	uint32_t more, before; /* Further copies under the one doorbell, and one-block frames before. */
};

static const struct frames cases[] = {
	{ { 18 } }, { { 19 } }, { { 60 } }, { { 1514 } },
	{ { 60 }, .checksums = true }, { { 60 }, .unsignalled = true },
	{ { 14, 46 } }, { { 18, 42 } }, { { 19, 41 } }, { { 6, 6, 6, 42 } }, { { 10, 7, 2, 41 } },
	{ { 18 }, .copied = true }, { { 19 }, .copied = true }, { { 30 }, .copied = true },
	{ { 31 }, .copied = true }, { { 60 }, .copied = true }, { { 240 }, .copied = true },
	{ { 60 }, .copied = true, .checksums = true },
	{ { 14, 46 }, .copied = true }, { { 18, 42 }, .copied = true }, { { 42, 18 }, .copied = true },
	{ { 60 }, .more = 3 }, { { 60 }, .copied = true, .more = 2 },
	{ { 60 }, .before = 1 }, { { 20, 20, 20, 20 }, .before = 63 },
	{ { 100 }, .copied = true, .before = 63 }, { { 200 }, .copied = true, .before = 62 },
};

static void post(struct ibv_qp *qp, const struct frames *f)
{
	struct ibv_sge sges[4];
	struct ibv_send_wr wrs[4], *bad;
	int count = 0;
	for (uint32_t at = 0; count < 4 && f->pieces[count]; at += f->pieces[count++] + GAP)
		sges[count] = (struct ibv_sge){ (uintptr_t)memory + at, f->pieces[count], KEY };
	for (uint32_t i = 0; i <= f->more; i++)
		wrs[i] = (struct ibv_send_wr){
			.next = i < f->more ? &wrs[i + 1] : NULL, .sg_list = sges, .num_sge = count, .opcode = IBV_WR_SEND,
			.send_flags = (f->copied ? IBV_SEND_INLINE : 0) | (f->checksums ? IBV_SEND_IP_CSUM : 0) |
				      (f->unsignalled || i < f->more ? 0 : IBV_SEND_SIGNALED) };
	CHECK(!ibv_post_send(qp, wrs, &bad));
}

static void take_picture(struct picture *p, struct ibv_device *device, const struct frames *f, uint8_t fill)
{
	struct ibv_context *ctx = ibv_open_device(device);
	CHECK(ctx);
	struct ibv_pd *pd = ibv_alloc_pd(ctx);
	struct ibv_cq *cq = ibv_create_cq(ctx, 127, NULL, NULL, 0);
	CHECK(pd && cq);
	struct ibv_qp *qp = ibv_create_qp(pd, &(struct ibv_qp_init_attr){
		.send_cq = cq, .recv_cq = cq, .qp_type = IBV_QPT_RAW_PACKET, .cap = { 8, 0, 4, 0, 240 } });
	CHECK(qp);
	for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++)
		CHECK(!ibv_modify_qp(qp, &(struct ibv_qp_attr){ .qp_state = state, .port_num = 1 }, IBV_QP_STATE | IBV_QP_PORT));
	for (uint32_t i = 0; i < f->before; i++)
		post(qp, &(struct frames){ { 60 } }), complete(cq, i, i);
	fill_queue(fill);
	post(qp, f);
	copy_queue(p);
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(ctx));
}

static void print_case(struct ibv_device *device, const struct frames *f)
{
	static struct picture a, b;
	take_picture(&a, device, f, FIRST_FILL);
	take_picture(&b, device, f, SECOND_FILL);
	printf("{\"inline_header\": %s, \"pieces\": [", truth[null_link == ETHERNET_INLINE_HEADER]);
	for (int i = 0; i < 4 && f->pieces[i]; i++)
		printf("%s%u", i ? ", " : "", f->pieces[i]);
	printf("], \"copied\": %s, \"checksums\": %s, \"signalled\": %s, \"copies\": %u",
	       truth[f->copied], truth[f->checksums], truth[!f->unsignalled], f->more + 1);
	print_pictures(&a, &b, f->before);
	printf("}");
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	struct ibv_device *device = set_up();
	printf("{\"library\": \"%s\", \"memory\": \"%p\", \"lkey\": %d, \"gap\": %d, \"frames\": [", argv[1], memory, KEY, GAP);
	const char *separator = "\n";
	for (null_link = ETHERNET; null_link <= ETHERNET_INLINE_HEADER; null_link++)
		for (size_t i = 0; i < sizeof cases / sizeof *cases; i++, separator = ",\n")
			printf("%s", separator), print_case(device, &cases[i]);
	printf("\n]}\n");
}
