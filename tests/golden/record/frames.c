/*
 * Prints tests/data/frames.json: the bytes that libmlx5 writes to send Ethernet frames, on the
 * benchmark's null device. frames.sh builds and runs it.
 *
 * Each case runs over two fills. A byte that differs between them is undefined, and printed as "..".
 */
#define _GNU_SOURCE
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "null_device.h"

#define CHECK(x) do { if (!(x)) fprintf(stderr, "line %d failed: %s\n", __LINE__, #x), exit(1); } while (0)

enum { PAGE = 4096, BLOCK = 64, KEY = 0x00a1a2a0, GAP = 5 };
/* A fixed place, so that every run prints the same. */
static uint8_t *const memory = (uint8_t *)0x111213140000;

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

struct picture {
	uint8_t ring[PAGE], record[8], uar[PAGE];
	uint32_t number;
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
	const struct queue *q = &null_device.qp[0];
	CHECK(q->send_blocks * BLOCK == PAGE);
	for (uint32_t i = 0; i < f->before; i++) {
		post(qp, &(struct frames){ { 60 } });
		((struct mlx5_cqe64 *)null_device.cq[0].ring)[i] = (struct mlx5_cqe64){
			.srqn_uidx = htobe32(q->user_index), .wqe_counter = htobe16(i),
			.sop_drop_qpn = htobe32(MLX5_OPCODE_SEND << 24 | q->number) };
		CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){}) == 1);
	}
	memset(q->send_ring, fill, PAGE), memset(q->record, fill, 8), memset(q->uar, fill + 1, PAGE);
	post(qp, f);
	memcpy(p->ring, q->send_ring, PAGE), memcpy(p->record, q->record, 8), memcpy(p->uar, q->uar, PAGE);
	p->number = q->number;
	CHECK(!ibv_destroy_qp(qp) && !ibv_destroy_cq(cq) && !ibv_dealloc_pd(pd) && !ibv_close_device(ctx));
}

static void print_bytes(const char *name, const uint8_t *a, const uint8_t *b, size_t start, size_t len)
{
	printf(", \"%s\": \"", name);
	for (size_t i = start; i < start + len; i++)
		a[i % PAGE] == b[i % PAGE] ? printf("%02x", a[i % PAGE]) : printf("..");
	printf("\"");
}

static void print_case(struct ibv_device *device, const struct frames *f)
{
	static const char *const truth[] = { "false", "true" };
	static struct picture a, b;
	take_picture(&a, device, f, 0xa5);
	take_picture(&b, device, f, 0x5a);
	printf("{\"inline_header\": %s, \"pieces\": [", truth[null_link == ETHERNET_INLINE_HEADER]);
	for (int i = 0; i < 4 && f->pieces[i]; i++)
		printf("%s%u", i ? ", " : "", f->pieces[i]);
	printf("], \"copied\": %s, \"checksums\": %s, \"signalled\": %s, \"copies\": %u, \"qpn\": %u, \"index\": %u",
	       truth[f->copied], truth[f->checksums], truth[!f->unsignalled], f->more + 1, a.number, f->before);
	print_bytes("wqe", a.ring, b.ring, f->before * BLOCK, (a.record[7] - f->before) * BLOCK);
	print_bytes("dbrec", a.record, b.record, 0, 8);
	size_t start = PAGE, end = 0;
	for (size_t i = 0; i < PAGE; i++)
		if (a.uar[i] != 0xa6 || b.uar[i] != 0x5b)
			start = i < start ? i : start, end = i + 1;
	printf(", \"uar_offset\": %zu", start);
	print_bytes("uar", a.uar, b.uar, start, end - start);
	printf("}");
}

int main(int argc, char **argv)
{
	CHECK(argc == 2);
	CHECK(mmap(memory, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == memory);
	for (int i = 0; i < PAGE; i++)
		memory[i] = i % 251;
	struct ibv_device **list = ibv_get_device_list(NULL);
	/* A real card is never opened. */
	CHECK(list && list[0] && !strcmp(ibv_get_device_name(list[0]), "null_0"));
	printf("{\"library\": \"%s\", \"memory\": \"%p\", \"lkey\": %d, \"gap\": %d, \"frames\": [", argv[1], memory, KEY, GAP);
	const char *separator = "\n";
	for (null_link = ETHERNET; null_link <= ETHERNET_INLINE_HEADER; null_link++)
		for (size_t i = 0; i < sizeof cases / sizeof *cases; i++, separator = ",\n")
			printf("%s", separator), print_case(list[0], &cases[i]);
	printf("\n]}\n");
}
