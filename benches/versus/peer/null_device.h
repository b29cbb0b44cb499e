/* What the null device shows of its queues. */
#ifndef NULL_DEVICE_H
#define NULL_DEVICE_H
#include <stdint.h>

enum { MAX_QUEUES = 1024 };

/* A queue, as its create command described it. It mirrors `Queue` in card.rs. */
struct queue {
	uint8_t *ring; /* A CQ's or SRQ's ring, or a QP's receive ring. */
	uint8_t *send_ring;
	uint32_t *record;
	uint8_t *uar;
	uint32_t entries, stride, send_blocks, number, user_index, live;
};

/* The port of the next context. It mirrors `Link` in workload.rs. */
extern enum link { INFINIBAND, ETHERNET, ETHERNET_INLINE_HEADER } null_link;

/* The queues of the newest context. Each table fills from its start. */
extern struct null_device {
	struct queue cq[MAX_QUEUES], qp[MAX_QUEUES], srq[MAX_QUEUES];
} null_device;
#endif
