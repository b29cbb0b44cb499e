/*
 * What libmlx5 wrote to a send queue of the benchmark's null device.
 *
 * Each case runs over two fills. A byte that differs between them is undefined, and printed as "..".
 */
#ifndef PICTURE_H
#define PICTURE_H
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

enum { PAGE = 4096, BLOCK = 64, KEY = 0x00a1a2a0, FIRST_FILL = 0xa5, SECOND_FILL = 0x5a };
/* A fixed place, so that every run prints the same. */
static uint8_t *const memory = (uint8_t *)0x111213140000;
static const char *const truth[] = { "false", "true" };

struct picture {
	uint8_t ring[PAGE], record[8], uar[PAGE];
	uint32_t number;
};

/* Maps `memory`, and returns the null device. A real card is never opened. */
static struct ibv_device *set_up(void)
{
	CHECK(mmap(memory, PAGE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == memory);
	for (int i = 0; i < PAGE; i++)
		memory[i] = i % 251;
	struct ibv_device **list = ibv_get_device_list(NULL);
	CHECK(list && list[0] && !strcmp(ibv_get_device_name(list[0]), "null_0"));
	return list[0];
}

/* Plays the card: completes the signalled request at `index`, as the CQ's entry `entry`. */
static void complete(struct ibv_cq *cq, uint32_t entry, uint32_t index)
{
	const struct queue *q = &null_device.qp[0];
	((struct mlx5_cqe64 *)null_device.cq[0].ring)[entry] = (struct mlx5_cqe64){
		.srqn_uidx = htobe32(q->user_index), .wqe_counter = htobe16(index),
		.sop_drop_qpn = htobe32(MLX5_OPCODE_SEND << 24 | q->number) };
	CHECK(ibv_poll_cq(cq, 1, &(struct ibv_wc){}) == 1);
}

static void fill_queue(uint8_t fill)
{
	const struct queue *q = &null_device.qp[0];
	CHECK(q->send_blocks * BLOCK == PAGE);
	memset(q->send_ring, fill, PAGE), memset(q->record, fill, 8), memset(q->uar, fill + 1, PAGE);
}

static void copy_queue(struct picture *p)
{
	const struct queue *q = &null_device.qp[0];
	memcpy(p->ring, q->send_ring, PAGE), memcpy(p->record, q->record, 8), memcpy(p->uar, q->uar, PAGE);
	p->number = q->number;
}

static void print_bytes(const char *name, const uint8_t *a, const uint8_t *b, size_t start, size_t len)
{
	printf(", \"%s\": \"", name);
	for (size_t i = start; i < start + len; i++)
		a[i % PAGE] == b[i % PAGE] ? printf("%02x", a[i % PAGE]) : printf("..");
	printf("\"");
}

/* Prints the blocks from `index` on, the doorbell record, and what was written to the UAR page. */
static void print_pictures(const struct picture *a, const struct picture *b, uint32_t index)
{
	printf(", \"qpn\": %u, \"index\": %u", a->number, index);
	print_bytes("wqe", a->ring, b->ring, index * BLOCK, (a->record[7] - index) * BLOCK);
	print_bytes("dbrec", a->record, b->record, 0, 8);
	size_t start = PAGE, end = 0;
	for (size_t i = 0; i < PAGE; i++)
		if (a->uar[i] != FIRST_FILL + 1 || b->uar[i] != SECOND_FILL + 1)
			start = i < start ? i : start, end = i + 1;
	printf(", \"uar_offset\": %zu", start);
	print_bytes("uar", a->uar, b->uar, start, end - start);
}
#endif
