/*
 * A tag-matching peer on libibverbs, for InfiniBand: tag_peer DEVICE
 *
 * It reads one command a line and answers each with one line. Numbers are decimal.
 *
 *   connect LID SENDING_QP RECEIVING_QP   the same three numbers of its own
 *   post TAG MASK CAPACITY                "ok", once the card's list holds the receive
 *   eager TAG LENGTH                      "ok", once the send has completed
 *   rendezvous TAG LENGTH                 "ok", once the request's send has completed
 *   next                                  the oldest unreported arrival, waiting for one:
 *                                           "matched TAG LENGTH"     the card matched it
 *                                           "unexpected TAG LENGTH"  software took it
 *                                           "fin TAG LENGTH"         our rendezvous is over
 *
 * Each side's sending QP is connected to the other's receiving QP, which has no send queue, as
 * rendezvous offload demands. All PSNs are 0. Byte i of a message is (TAG + i + i / 251) mod 256.
 * A wrong byte or a failed completion ends the program with exit code 1.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <err.h>
#include <errno.h>
#include <infiniband/tm_types.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <poll.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { PORT = 1, DEPTH = 64, UNTAGGED_SIZE = 32768, MAX_ARRIVALS = 1024 };

/* Registered memory with one use. Work requests carry its address. */
struct buffer {
	enum { UNTAGGED, TAGGED, SENT, SOURCE, FETCHED } use;
	uint8_t *bytes;
	uint32_t length;
	struct ibv_mr *mr;
	struct ibv_tmh header; /* of the message that it belongs to */
};

struct rendezvous_request {
	struct ibv_tmh header;
	struct ibv_rvh source;
};

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_cq_ex *cq;
static struct ibv_srq *srq;
static struct ibv_qp *sending, *receiving;
static struct buffer *sources[DEPTH]; /* by the context word of their requests */
static unsigned sends_in_flight, list_operations_in_flight, unexpected_count;
static char *arrivals[MAX_ARRIVALS];
static unsigned arrived, reported;

#define MADE(call) ({ __auto_type made = (call); if (!made) err(1, #call); made; })
#define DONE(call) do { if ((errno = (call))) err(1, #call); } while (0)

static uint8_t pattern(uint64_t tag, size_t i)
{
	return tag + i + i / 251;
}

static void fill(uint8_t *payload, uint32_t length, uint64_t tag)
{
	for (size_t i = 0; i < length; i++)
		payload[i] = pattern(tag, i);
}

/* Checks a payload and queues its report. */
static void arrive(const char *how, const struct ibv_tmh *header, const uint8_t *payload, uint32_t length)
{
	uint64_t tag = be64toh(header->tag);
	for (size_t i = 0; i < length; i++)
		if (payload[i] != pattern(tag, i))
			errx(1, "%s %" PRIu64 ": byte %zu of %u is wrong", how, tag, i, length);
	if (arrived - reported == MAX_ARRIVALS)
		errx(1, "too many unreported arrivals");
	if (asprintf(&arrivals[arrived++ % MAX_ARRIVALS], "%s %" PRIu64 " %u", how, tag, length) < 0)
		err(1, "asprintf");
}

static struct buffer *new_buffer(int use, uint32_t length)
{
	struct buffer *buffer = MADE(calloc(1, sizeof *buffer));
	int access = use == SOURCE ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE;
	buffer->use = use;
	buffer->length = length;
	buffer->bytes = MADE(calloc(1, (size_t)length + 1));
	buffer->mr = MADE(ibv_reg_mr(pd, buffer->bytes, (size_t)length + 1, access));
	return buffer;
}

static void free_buffer(struct buffer *buffer)
{
	DONE(ibv_dereg_mr(buffer->mr));
	free(buffer->bytes);
	free(buffer);
}

static struct ibv_sge segment(const struct buffer *buffer)
{
	return (struct ibv_sge){ (uintptr_t)buffer->bytes, buffer->length, buffer->mr->lkey };
}

static void post_untagged(struct buffer *buffer)
{
	struct ibv_sge sge = segment(buffer);
	struct ibv_recv_wr *bad, wr = { .wr_id = (uintptr_t)buffer, .sg_list = &sge, .num_sge = 1 };
	DONE(ibv_post_srq_recv(srq, &wr, &bad));
}

/* Sends `buffer`, or reads `source` into it. */
static void post_send(struct buffer *buffer, const struct ibv_rvh *source)
{
	struct ibv_sge sge = segment(buffer);
	struct ibv_send_wr *bad, wr = {
		.wr_id = (uintptr_t)buffer,
		.sg_list = &sge,
		.num_sge = 1,
		.opcode = source ? IBV_WR_RDMA_READ : IBV_WR_SEND,
		.send_flags = IBV_SEND_SIGNALED,
	};
	if (source) {
		wr.wr.rdma.remote_addr = be64toh(source->va);
		wr.wr.rdma.rkey = be32toh(source->rkey);
	}
	DONE(ibv_post_send(sending, &wr, &bad));
	sends_in_flight++;
}

static void post_list_operation(struct ibv_ops_wr wr)
{
	struct ibv_ops_wr *bad;
	wr.flags = IBV_OPS_SIGNALED | IBV_OPS_TM_SYNC;
	wr.tm.unexpected_cnt = unexpected_count;
	DONE(ibv_post_srq_ops(srq, &wr, &bad));
	list_operations_in_flight++;
}

static void on_untagged(struct buffer *buffer, uint32_t length)
{
	const struct rendezvous_request *message = (void *)buffer->bytes;
	const struct ibv_tmh *header = &message->header;
	uint32_t slot = be32toh(header->app_ctx);

	if (length < sizeof *header || memcmp(header->reserved, "\0\0", 3))
		errx(1, "a malformed header, in a message of %u bytes", length);
	if (header->opcode == IBV_TMH_EAGER) {
		arrive("unexpected", header, buffer->bytes + sizeof *header, length - sizeof *header);
	} else if (header->opcode == IBV_TMH_RNDV && length >= sizeof *message) {
		struct buffer *target = new_buffer(FETCHED, be32toh(message->source.len));
		target->header = *header;
		post_send(target, &message->source);
	} else if (header->opcode == IBV_TMH_FIN && slot < DEPTH && sources[slot] &&
		   sources[slot]->header.tag == header->tag) {
		arrive("fin", header, sources[slot]->bytes, sources[slot]->length);
		free_buffer(sources[slot]);
		sources[slot] = NULL;
	} else {
		errx(1, "a stray message: opcode %u, context %u, %u bytes", header->opcode, slot, length);
	}
	if (header->opcode != IBV_TMH_FIN) {
		unexpected_count++;
		post_list_operation((struct ibv_ops_wr){ .opcode = IBV_WR_TAG_SYNC });
	}
	post_untagged(buffer);
}

static void on_fetched(struct buffer *buffer)
{
	struct buffer *fin = new_buffer(SENT, sizeof buffer->header);
	arrive("unexpected", &buffer->header, buffer->bytes, buffer->length);
	buffer->header.opcode = IBV_TMH_FIN;
	memcpy(fin->bytes, &buffer->header, fin->length);
	post_send(fin, NULL);
}

/* Handles one completion, if there is one. */
static bool progress(void)
{
	struct ibv_wc_tm_info matched;
	int polled = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });
	if (polled == ENOENT)
		return false;
	DONE(polled);
	if (cq->status != IBV_WC_SUCCESS)
		errx(1, "a completion failed: %s", ibv_wc_status_str(cq->status));
	struct buffer *buffer = (void *)(uintptr_t)cq->wr_id;
	uint32_t length = ibv_wc_read_byte_len(cq);
	unsigned flags = ibv_wc_read_wc_flags(cq);
	ibv_wc_read_tm_info(cq, &matched);
	ibv_end_poll(cq);

	if (!buffer) {
		list_operations_in_flight--;
	} else if (buffer->use == UNTAGGED) {
		on_untagged(buffer, length);
	} else if (buffer->use == TAGGED) {
		if (flags & IBV_WC_TM_MATCH)
			buffer->header.tag = htobe64(matched.tag);
		if (flags & IBV_WC_TM_DATA_VALID) {
			if (length > buffer->length)
				errx(1, "%u bytes arrived in a buffer of %u", length, buffer->length);
			arrive("matched", &buffer->header, buffer->bytes, length);
			free_buffer(buffer);
		}
	} else {
		if (buffer->use == FETCHED)
			on_fetched(buffer);
		sends_in_flight--;
		free_buffer(buffer);
	}
	return true;
}

static void progress_or_rest(void)
{
	if (!progress())
		usleep(1000);
}

static struct ibv_qp *new_qp(uint32_t send_depth)
{
	struct ibv_qp_init_attr init = {
		.send_cq = ibv_cq_ex_to_cq(cq),
		.recv_cq = ibv_cq_ex_to_cq(cq),
		.srq = srq,
		.cap = { .max_send_wr = send_depth, .max_send_sge = !!send_depth },
		.qp_type = IBV_QPT_RC,
	};
	return MADE(ibv_create_qp(pd, &init));
}

static void connect_qp(struct ibv_qp *qp, uint16_t lid, uint32_t number)
{
	struct ibv_qp_attr attr = {
		.port_num = PORT,
		.qp_access_flags = IBV_ACCESS_REMOTE_READ,
		.path_mtu = IBV_MTU_1024,
		.dest_qp_num = number,
		.ah_attr = { .dlid = lid, .port_num = PORT },
		.max_dest_rd_atomic = 4,
		.max_rd_atomic = 1,
		.min_rnr_timer = 12,
		.timeout = 18,
		.retry_cnt = 7,
		.rnr_retry = 7,
	};
	attr.qp_state = IBV_QPS_INIT;
	DONE(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	attr.qp_state = IBV_QPS_RTR;
	DONE(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
			   IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
	attr.qp_state = IBV_QPS_RTS;
	DONE(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
			   IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void set_up(const char *name)
{
	struct ibv_device **device = MADE(ibv_get_device_list(NULL));
	while (*device && strcmp(ibv_get_device_name(*device), name))
		device++;
	if (!*device)
		errx(1, "no device is called %s", name);
	context = MADE(ibv_open_device(*device));
	pd = MADE(ibv_alloc_pd(context));

	struct ibv_cq_init_attr_ex cq_init = {
		.cqe = 8 * DEPTH,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_TM_INFO,
	};
	cq = MADE(ibv_create_cq_ex(context, &cq_init));
	struct ibv_srq_init_attr_ex srq_init = {
		.attr = { .max_wr = DEPTH, .max_sge = 1 },
		.comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_CQ |
			     IBV_SRQ_INIT_ATTR_TM,
		.srq_type = IBV_SRQT_TM,
		.pd = pd,
		.cq = ibv_cq_ex_to_cq(cq),
		.tm_cap = { .max_num_tags = DEPTH, .max_ops = 2 * DEPTH },
	};
	srq = MADE(ibv_create_srq_ex(context, &srq_init));
	for (int i = 0; i < DEPTH; i++)
		post_untagged(new_buffer(UNTAGGED, UNTAGGED_SIZE));
	sending = new_qp(2 * DEPTH);
	receiving = new_qp(0);
}

static void post_tagged(uint64_t tag, uint64_t mask, uint32_t capacity)
{
	struct buffer *buffer = new_buffer(TAGGED, capacity);
	struct ibv_sge sge = segment(buffer);
	post_list_operation((struct ibv_ops_wr){
		.opcode = IBV_WR_TAG_ADD,
		.tm.add = { (uintptr_t)buffer, &sge, 1, tag & mask, mask },
	});
}

static void send_eager(uint64_t tag, uint32_t length)
{
	struct ibv_tmh header = { .opcode = IBV_TMH_EAGER, .tag = htobe64(tag) };
	struct buffer *message = new_buffer(SENT, sizeof header + length);
	memcpy(message->bytes, &header, sizeof header);
	fill(message->bytes + sizeof header, length, tag);
	post_send(message, NULL);
}

static void send_rendezvous(uint64_t tag, uint32_t length)
{
	uint32_t slot = 1; /* not 0, so that a FIN which loses the context is noticed */
	while (sources[slot])
		if (++slot == DEPTH)
			errx(1, "too many unfinished rendezvous");
	struct buffer *source = sources[slot] = new_buffer(SOURCE, length);
	source->header = (struct ibv_tmh){ .opcode = IBV_TMH_RNDV, .app_ctx = htobe32(slot), .tag = htobe64(tag) };
	fill(source->bytes, length, tag);

	struct rendezvous_request request = {
		source->header,
		{ htobe64((uintptr_t)source->bytes), htobe32(source->mr->rkey), htobe32(length) },
	};
	struct buffer *message = new_buffer(SENT, sizeof request);
	memcpy(message->bytes, &request, sizeof request);
	post_send(message, NULL);
}

static void settle(void)
{
	while (sends_in_flight || list_operations_in_flight)
		progress_or_rest();
}

static void obey(const char *line)
{
	char verb[16] = "";
	uint64_t n[3];
	int numbers = sscanf(line, "%15s %" SCNu64 " %" SCNu64 " %" SCNu64, verb, n, n + 1, n + 2) - 1;

	if (!strcmp(verb, "connect") && numbers == 3) {
		struct ibv_port_attr port;
		DONE(ibv_query_port(context, PORT, &port));
		connect_qp(receiving, n[0], n[1]);
		connect_qp(sending, n[0], n[2]);
		printf("%u %u %u\n", port.lid, sending->qp_num, receiving->qp_num);
		return;
	}
	if (!strcmp(verb, "next") && numbers == 0) {
		while (reported == arrived)
			progress_or_rest();
		puts(arrivals[reported % MAX_ARRIVALS]);
		free(arrivals[reported++ % MAX_ARRIVALS]);
		return;
	}
	if (!strcmp(verb, "post") && numbers == 3)
		post_tagged(n[0], n[1], n[2]);
	else if (!strcmp(verb, "eager") && numbers == 2)
		send_eager(n[0], n[1]);
	else if (!strcmp(verb, "rendezvous") && numbers == 2)
		send_rendezvous(n[0], n[1]);
	else
		errx(1, "not a command: %s", line);
	settle();
	puts("ok");
}

int main(int argc, char **argv)
{
	char line[128];
	if (argc != 2)
		errx(2, "usage: tag_peer DEVICE");
	set_up(argv[1]);
	setvbuf(stdin, NULL, _IONBF, 0); /* so that poll() sees every unread command */
	setvbuf(stdout, NULL, _IOLBF, 0);
	for (;;) {
		if (progress() || poll(&(struct pollfd){ .fd = STDIN_FILENO, .events = POLLIN }, 1, 1) < 1)
			continue;
		if (!fgets(line, sizeof line, stdin))
			break;
		obey(line);
	}
	settle();
	if (reported != arrived)
		errx(1, "nobody asked for: %s", arrivals[reported % MAX_ARRIVALS]);
	return 0;
}
