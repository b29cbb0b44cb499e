/*
 * A DC peer on libmlx5, with one target and one initiator: dc_peer DEVICE [GID_INDEX]
 *
 * It first prints its address: LID GID TARGET ACCESS_KEY MEMORY RKEY. The GID is written like an IPv6
 * address, and all else here is decimal. MEMORY is 1 MiB that peers may read, write and run atomics on.
 * RoCE needs the GID index; on InfiniBand it adds a GRH.
 *
 * Then it reads one command a line and answers each with one line.
 *
 *   aim ADDRESS...             "ok": later requests go to the peer with those six fields
 *   send SEED LENGTH           "ok", once the request has completed
 *   send-imm SEED LENGTH       the same, with SEED as immediate data
 *   write OFFSET SEED LENGTH   "ok"; the offset is into the peer's memory
 *   read OFFSET SEED LENGTH    "ok", if those are the bytes there
 *   add OFFSET VALUE           the old value
 *   swap OFFSET EXPECTED NEW   the old value
 *   receive SEED               waits for a message: "LENGTH", or "LENGTH IMMEDIATE"
 *   fill OFFSET SEED LENGTH    "ok": puts those bytes in its own memory
 *   check OFFSET SEED LENGTH   "ok", if its own memory holds them
 *
 * Byte i of a payload is (SEED + i + i / 251) mod 256, and a message has at most 64 KiB. A request that
 * fails is answered with "failed STATUS", an ibv_wc_status, and the initiator is made ready again.
 * A wrong byte, a failed receive or a minute's wait ends the program with exit code 1.
 */
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <errno.h>
#include <infiniband/mlx5dv.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#define MADE(call) ({ __auto_type made = (call); if (!made) err(1, #call); made; })
#define DONE(call) do { if ((errno = (call))) err(1, #call); } while (0)

enum { PORT = 1, RECEIVES = 16, MESSAGE = 64 << 10, SHARED = 1 << 20, WAIT_MS = 60000 };
enum { REMOTE = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC };

static struct ibv_pd *pd;
static struct ibv_cq *send_cq, *receive_cq;
static struct ibv_srq *srq;
static struct ibv_qp *initiator;
static struct ibv_mr *shared, *scratch, *inbox;
static struct ibv_ah_attr path = { .port_num = PORT, .grh.hop_limit = 64 };
static enum ibv_mtu mtu;

static struct {
	struct ibv_ah *ah;
	uint32_t target, rkey;
	uint64_t access_key, memory;
} peer;

static uint8_t pattern(uint64_t seed, size_t i)
{
	return seed + i + i / 251;
}

static uint8_t *bytes_of(const struct ibv_mr *mr, uint64_t offset, uint64_t length)
{
	if (offset > mr->length || length > mr->length - offset)
		errx(1, "%" PRIu64 " bytes at %" PRIu64 " do not fit in %zu", length, offset, mr->length);
	return (uint8_t *)mr->addr + offset;
}

static void fill(const struct ibv_mr *mr, uint64_t offset, uint64_t seed, uint64_t length)
{
	uint8_t *bytes = bytes_of(mr, offset, length);
	for (size_t i = 0; i < length; i++)
		bytes[i] = pattern(seed, i);
}

static void check(const struct ibv_mr *mr, uint64_t offset, uint64_t seed, uint64_t length)
{
	const uint8_t *bytes = bytes_of(mr, offset, length);
	for (size_t i = 0; i < length; i++)
		if (bytes[i] != pattern(seed, i))
			errx(1, "seed %" PRIu64 ": byte %zu of %" PRIu64 " is wrong", seed, i, length);
}

static struct ibv_mr *new_memory(size_t length, int access)
{
	return MADE(ibv_reg_mr(pd, MADE(calloc(1, length)), length, IBV_ACCESS_LOCAL_WRITE | access));
}

static void post_receive(uint64_t slot)
{
	struct ibv_sge segment = { (uintptr_t)inbox->addr + slot * MESSAGE, MESSAGE, inbox->lkey };
	struct ibv_recv_wr request = { .wr_id = slot, .sg_list = &segment, .num_sge = 1 }, *bad;
	DONE(ibv_post_srq_recv(srq, &request, &bad));
}

static struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc completion;
	for (int waited = 0; waited < WAIT_MS; waited++, usleep(1000)) {
		int count = ibv_poll_cq(cq, 1, &completion);
		if (count < 0)
			errx(1, "polling failed");
		if (count)
			return completion;
	}
	errx(1, "no completion");
}

static struct ibv_qp *create_target(uint64_t access_key)
{
	struct ibv_qp_init_attr_ex attr = { .qp_type = IBV_QPT_DRIVER, .send_cq = receive_cq, .recv_cq = receive_cq,
					    .srq = srq, .comp_mask = IBV_QP_INIT_ATTR_PD, .pd = pd };
	struct mlx5dv_qp_init_attr dc = { .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC,
					  .dc_init_attr = { .dc_type = MLX5DV_DCTYPE_DCT, .dct_access_key = access_key } };
	struct ibv_qp *target = MADE(mlx5dv_create_qp(pd->context, &attr, &dc));
	struct ibv_qp_attr step = { .qp_state = IBV_QPS_INIT, .port_num = PORT, .qp_access_flags = REMOTE,
				    .path_mtu = mtu, .min_rnr_timer = 12, .ah_attr = path };
	DONE(ibv_modify_qp(target, &step, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
	step.qp_state = IBV_QPS_RTR;
	DONE(ibv_modify_qp(target, &step, IBV_QP_STATE | IBV_QP_MIN_RNR_TIMER | IBV_QP_AV | IBV_QP_PATH_MTU));
	return target;
}

static void make_initiator_ready(void)
{
	struct ibv_qp_attr step = { .qp_state = IBV_QPS_RESET, .port_num = PORT, .path_mtu = mtu, .ah_attr = path,
				    .timeout = 14, .retry_cnt = 3, .rnr_retry = 7, .max_rd_atomic = 1 };
	DONE(ibv_modify_qp(initiator, &step, IBV_QP_STATE));
	step.qp_state = IBV_QPS_INIT;
	DONE(ibv_modify_qp(initiator, &step, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT));
	step.qp_state = IBV_QPS_RTR;
	DONE(ibv_modify_qp(initiator, &step, IBV_QP_STATE | IBV_QP_PATH_MTU | IBV_QP_AV));
	step.qp_state = IBV_QPS_RTS;
	DONE(ibv_modify_qp(initiator, &step, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
						     IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

static void create_initiator(void)
{
	struct ibv_qp_init_attr_ex attr = {
		.qp_type = IBV_QPT_DRIVER, .send_cq = send_cq, .recv_cq = send_cq, .pd = pd,
		.cap = { .max_send_wr = 4, .max_send_sge = 1 },
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM | IBV_QP_EX_WITH_RDMA_WRITE |
				  IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD |
				  IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP };
	struct mlx5dv_qp_init_attr dc = { .comp_mask = MLX5DV_QP_INIT_ATTR_MASK_DC, .dc_init_attr.dc_type = MLX5DV_DCTYPE_DCI };
	initiator = MADE(mlx5dv_create_qp(pd->context, &attr, &dc));
	make_initiator_ready();
}

static struct ibv_qp_ex *begin_request(void)
{
	if (!peer.ah)
		errx(1, "a request came before `aim`");
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(initiator);
	ibv_wr_start(qp);
	qp->wr_flags = IBV_SEND_SIGNALED;
	return qp;
}

/* Runs the request on the first bytes of the scratch memory. A failure is answered here. */
static bool finish_request(uint64_t length)
{
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(initiator);
	mlx5dv_wr_set_dc_addr(mlx5dv_qp_ex_from_ibv_qp_ex(qp), peer.ah, peer.target, peer.access_key);
	ibv_wr_set_sge(qp, scratch->lkey, (uintptr_t)bytes_of(scratch, 0, length), length);
	DONE(ibv_wr_complete(qp));
	enum ibv_wc_status status = await(send_cq).status;
	if (status != IBV_WC_SUCCESS) {
		make_initiator_ready();
		printf("failed %d\n", status);
	}
	return status == IBV_WC_SUCCESS;
}

static void send_pattern(uint64_t seed, uint64_t length)
{
	fill(scratch, 0, seed, length);
	if (finish_request(length))
		puts("ok");
}

static void finish_atomic(void)
{
	if (finish_request(sizeof(uint64_t)))
		printf("%" PRIu64 "\n", *(uint64_t *)scratch->addr);
}

static void receive(uint64_t seed)
{
	struct ibv_wc completion = await(receive_cq);
	if (completion.status != IBV_WC_SUCCESS)
		errx(1, "a receive failed: %s", ibv_wc_status_str(completion.status));
	check(inbox, completion.wr_id * MESSAGE, seed, completion.byte_len);
	post_receive(completion.wr_id);
	if (completion.wc_flags & IBV_WC_WITH_IMM)
		printf("%u %u\n", completion.byte_len, be32toh(completion.imm_data));
	else
		printf("%u\n", completion.byte_len);
}

static void aim(const char *line)
{
	struct ibv_ah_attr to = path;
	char gid[INET6_ADDRSTRLEN];
	if (sscanf(line, "aim %hu %45s %u %" SCNu64 " %" SCNu64 " %u", &to.dlid, gid, &peer.target, &peer.access_key,
		   &peer.memory, &peer.rkey) != 6 || inet_pton(AF_INET6, gid, to.grh.dgid.raw) != 1)
		errx(1, "not an address: %s", line);
	if (peer.ah)
		DONE(ibv_destroy_ah(peer.ah));
	peer.ah = MADE(ibv_create_ah(pd, &to));
	puts("ok");
}

static void obey(const char *line)
{
	char word[16] = "";
	uint64_t a, b, c;
	int numbers = sscanf(line, "%15s %" SCNu64 " %" SCNu64 " %" SCNu64, word, &a, &b, &c) - 1;
#define IS(name, count) (!strcmp(word, name) && numbers == (count))
	if (!strcmp(word, "aim")) {
		aim(line);
	} else if (IS("send", 2)) {
		ibv_wr_send(begin_request());
		send_pattern(a, b);
	} else if (IS("send-imm", 2)) {
		ibv_wr_send_imm(begin_request(), htobe32(a));
		send_pattern(a, b);
	} else if (IS("write", 3)) {
		ibv_wr_rdma_write(begin_request(), peer.rkey, peer.memory + a);
		send_pattern(b, c);
	} else if (IS("read", 3)) {
		fill(scratch, 0, b + 1, c);
		ibv_wr_rdma_read(begin_request(), peer.rkey, peer.memory + a);
		if (finish_request(c))
			check(scratch, 0, b, c), puts("ok");
	} else if (IS("add", 2)) {
		ibv_wr_atomic_fetch_add(begin_request(), peer.rkey, peer.memory + a, b);
		finish_atomic();
	} else if (IS("swap", 3)) {
		ibv_wr_atomic_cmp_swp(begin_request(), peer.rkey, peer.memory + a, b, c);
		finish_atomic();
	} else if (IS("receive", 1)) {
		receive(a);
	} else if (IS("fill", 3)) {
		fill(shared, a, b, c), puts("ok");
	} else if (IS("check", 3)) {
		check(shared, a, b, c), puts("ok");
	} else {
		errx(1, "not a command: %s", line);
	}
}

static struct ibv_context *open_device(const char *name)
{
	for (struct ibv_device **device = MADE(ibv_get_device_list(NULL)); *device; device++)
		if (!strcmp(ibv_get_device_name(*device), name))
			return MADE(ibv_open_device(*device));
	errx(1, "no device is named %s", name);
}

int main(int argc, char **argv)
{
	if (argc != 2 && argc != 3)
		errx(2, "usage: dc_peer DEVICE [GID_INDEX]");
	setlinebuf(stdout);
	struct ibv_context *context = open_device(argv[1]);
	struct ibv_port_attr port;
	union ibv_gid gid;
	path.is_global = argc == 3;
	path.grh.sgid_index = path.is_global ? atoi(argv[2]) : 0;
	DONE(ibv_query_port(context, PORT, &port));
	DONE(ibv_query_gid(context, PORT, path.grh.sgid_index, &gid));
	mtu = port.active_mtu;

	pd = MADE(ibv_alloc_pd(context));
	send_cq = MADE(ibv_create_cq(context, 4, NULL, NULL, 0));
	receive_cq = MADE(ibv_create_cq(context, RECEIVES, NULL, NULL, 0));
	srq = MADE(ibv_create_srq(pd, &(struct ibv_srq_init_attr){ .attr = { .max_wr = RECEIVES, .max_sge = 1 } }));
	shared = new_memory(SHARED, REMOTE);
	scratch = new_memory(SHARED, 0);
	inbox = new_memory(RECEIVES * MESSAGE, 0);
	for (int slot = 0; slot < RECEIVES; slot++)
		post_receive(slot);
	uint64_t access_key;
	if (getrandom(&access_key, sizeof access_key, 0) != sizeof access_key)
		err(1, "getrandom");
	struct ibv_qp *target = create_target(access_key);
	create_initiator();

	char line[256];
	printf("%u %s %u %" PRIu64 " %" PRIuPTR " %u\n", port.lid, inet_ntop(AF_INET6, gid.raw, line, sizeof line),
	       target->qp_num, access_key, (uintptr_t)shared->addr, shared->rkey);
	while (fgets(line, sizeof line, stdin))
		obey(line);
	DONE(ibv_destroy_qp(initiator));
	DONE(ibv_destroy_qp(target));
}
