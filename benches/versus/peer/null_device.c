/*
 * A null device: enough of uverbs for an unmodified libibverbs and libmlx5 to see a ConnectX-5.
 * UAR pages are plain memory. Nothing here runs on the data path.
 *
 * The sysfs half is a directory tree that SYSFS_PATH names. Its "dev" file says 1:3, so /dev/null
 * can stand in for the character device.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/netlink.h>
#include <stdarg.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <rdma/ib_user_ioctl_cmds.h>
#include <rdma/ib_user_ioctl_verbs.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>
#include <rdma/mlx5_user_ioctl_cmds.h>
#include <rdma/rdma_user_ioctl_cmds.h>

#include "null_device.h"

enum { UARS = 32, FIRST_QP = 0x0a1b2c, FIRST_CQ = 0x03d4e5, FIRST_SRQ = 0x067f80, LID = 0x11 };

struct null_device null_device;
enum link null_link;

static int dev_fd = -1;
static uint8_t *uar[UARS];
static uint32_t nuar, nhandle;
static struct ib_uverbs_ioctl_hdr *hdr;

static struct ib_uverbs_attr *find(unsigned id)
{
	for (int i = 0; i < hdr->num_attrs; i++)
		if (hdr->attrs[i].attr_id == id)
			return &hdr->attrs[i];
	return NULL;
}

/* Inputs of up to 8 bytes sit in the attribute; longer ones are pointed to. */
static void in(unsigned id, void *dst, size_t size)
{
	struct ib_uverbs_attr *a = find(id);
	memset(dst, 0, size);
	if (!a)
		return;
	const void *src = a->len <= 8 ? (void *)&a->data : (void *)(uintptr_t)a->data;
	memcpy(dst, src, a->len < size ? a->len : size);
}

static uint64_t in64(unsigned id)
{
	uint64_t v;
	in(id, &v, sizeof v);
	return v;
}

static void out(unsigned id, const void *src, size_t size)
{
	struct ib_uverbs_attr *a = find(id);
	if (!a)
		return;
	memset((void *)(uintptr_t)a->data, 0, a->len);
	memcpy((void *)(uintptr_t)a->data, src, a->len < size ? a->len : size);
	a->flags |= UVERBS_ATTR_F_VALID_OUTPUT;
}

static void out32(unsigned id, uint32_t v) { out(id, &v, sizeof v); }
static void out64(unsigned id, uint64_t v) { out(id, &v, sizeof v); }
static void out_handle(unsigned id, uint64_t v) { find(id)->data = v; }

/* Lowest free slot, so that a recreated queue gets the same number again. */
static struct queue *new_queue(struct queue *table, uint32_t base, unsigned handle_attr,
				    uint64_t buf, uint64_t db)
{
	for (int i = 0; i < MAX_QUEUES; i++) {
		if (table[i].live)
			continue;
		table[i] = (struct queue){ .live = 1, .number = base + i,
			.ring = (void *)(uintptr_t)buf, .record = (void *)(uintptr_t)db };
		out_handle(handle_attr, i);
		return &table[i];
	}
	return NULL;
}

static int destroy_queue(struct queue *table, unsigned handle_attr, unsigned resp_attr)
{
	table[find(handle_attr)->data % MAX_QUEUES].live = 0;
	out64(resp_attr, 0);
	return 0;
}

static int get_context(void)
{
	struct mlx5_ib_alloc_ucontext_resp r = {
		.qp_tab_size = 1 << 18, .bf_reg_size = 512, .cache_line_size = 64,
		.tot_bfregs = 0, /* the library allocates UARs as it needs them */
		.max_sq_desc_sz = 1024, .max_rq_desc_sz = 512, .max_send_wqebb = 1 << 15,
		.max_recv_wr = 1 << 15, .max_srq_recv_wr = 1 << 15, .num_ports = 1,
		.response_length = sizeof r, .cqe_version = 1,
		.cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE | MLX5_USER_CMDS_SUPP_UHW_CREATE_AH,
		.log_uar_size = 12, .num_uars_per_page = 1,
		.eth_min_inline = null_link == ETHERNET ? MLX5_USER_INLINE_MODE_NONE : MLX5_USER_INLINE_MODE_L2,
	};
	/* One context at a time: a new one starts the numbering again. */
	nuar = nhandle = 0;
	for (int i = 0; i < MAX_QUEUES; i++)
		null_device.cq[i].live = null_device.qp[i].live = null_device.srq[i].live = 0;
	out32(UVERBS_ATTR_GET_CONTEXT_NUM_COMP_VECTORS, 1);
	out64(UVERBS_ATTR_GET_CONTEXT_CORE_SUPPORT, 1);
	out(UVERBS_ATTR_UHW_OUT, &r, sizeof r);
	return 0;
}

static int query_device(void)
{
	struct ib_uverbs_ex_query_device_resp r = {
		.base = { .vendor_id = 0x2c9, .vendor_part_id = 4119, .max_mr_size = ~0ull,
			  .max_qp = 1 << 18, .max_qp_wr = 1 << 15, .max_sge = 30, .max_sge_rd = 30,
			  .max_cq = 1 << 24, .max_cqe = (1 << 22) - 1, .max_mr = 1 << 24,
			  .max_pd = 1 << 23, .max_qp_rd_atom = 16, .max_qp_init_rd_atom = 16,
			  .atomic_cap = 1, .max_srq = 1 << 23, .max_srq_wr = (1 << 15) - 1,
			  .max_srq_sge = 31, .phys_port_cnt = 1,
			  .device_cap_flags = null_link == INFINIBAND ? 0 : IB_UVERBS_DEVICE_RAW_IP_CSUM },
		.response_length = sizeof r,
		.tm_caps = { .max_rndv_hdr_size = 64, .max_num_tags = 127, .flags = 1,
			     .max_ops = 1 << 15, .max_sge = 1 },
	};
	struct mlx5_ib_query_device_resp drv = { .response_length = sizeof drv };
	out(UVERBS_ATTR_CORE_OUT, &r, sizeof r);
	out(UVERBS_ATTR_UHW_OUT, &drv, sizeof drv);
	return 0;
}

static int query_port(void)
{
	struct ib_uverbs_query_port_resp_ex r = { .legacy_resp = {
		.max_msg_sz = 1 << 30, .gid_tbl_len = 8, .pkey_tbl_len = 128, .lid = LID,
		.state = 4, .max_mtu = 5, .active_mtu = 5, .phys_state = 5, .link_layer = null_link == INFINIBAND ? 1 : 2 } };
	out(UVERBS_ATTR_QUERY_PORT_RESP, &r, sizeof r);
	return 0;
}

/* Commands with no ioctl method of their own, tunnelled through INVOKE_WRITE. */
static int invoke_write(void)
{
	uint64_t cmd = in64(UVERBS_ATTR_WRITE_CMD);
	switch (cmd) {
	case IB_USER_VERBS_CMD_QUERY_DEVICE: /* the library's probe for INVOKE_WRITE */
		return ENOSPC;
	case IB_USER_VERBS_CMD_FLAG_EXTENDED | IB_USER_VERBS_EX_CMD_QUERY_DEVICE:
		return query_device();
	case IB_USER_VERBS_CMD_ALLOC_PD:
		out32(UVERBS_ATTR_CORE_OUT, nhandle++);
		out32(UVERBS_ATTR_UHW_OUT, nhandle);
		return 0;
	case IB_USER_VERBS_CMD_REG_MR: {
		uint32_t key = 0x1800ab + (nhandle << 8), r[] = { nhandle++, key, key };
		out(UVERBS_ATTR_CORE_OUT, r, sizeof r);
		return 0;
	}
	case IB_USER_VERBS_CMD_MODIFY_QP:
		return 0;
	}
	return EOPNOTSUPP;
}

static int alloc_uar(void)
{
	if (nuar == UARS)
		return ENOMEM;
	out_handle(MLX5_IB_ATTR_UAR_OBJ_ALLOC_HANDLE, nhandle++);
	out64(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_OFFSET, (uint64_t)nuar << 12);
	out32(MLX5_IB_ATTR_UAR_OBJ_ALLOC_MMAP_LENGTH, 4096);
	out32(MLX5_IB_ATTR_UAR_OBJ_ALLOC_PAGE_ID, 0x100 + nuar++);
	return 0;
}

static int create_cq(void)
{
	struct mlx5_ib_create_cq c;
	in(UVERBS_ATTR_UHW_IN, &c, sizeof c);
	struct queue *q = new_queue(null_device.cq, FIRST_CQ, UVERBS_ATTR_CREATE_CQ_HANDLE, c.buf_addr, c.db_addr);
	if (!q)
		return ENOMEM;
	q->entries = in64(UVERBS_ATTR_CREATE_CQ_CQE) + 1; /* already a power of two */
	q->stride = c.cqe_size;
	out32(UVERBS_ATTR_CREATE_CQ_RESP_CQE, q->entries - 1);
	out32(UVERBS_ATTR_UHW_OUT, q->number);
	return 0;
}

static int create_qp(void)
{
	struct mlx5_ib_create_qp c;
	struct ib_uverbs_qp_cap cap;
	in(UVERBS_ATTR_UHW_IN, &c, sizeof c);
	in(UVERBS_ATTR_CREATE_QP_CAP, &cap, sizeof cap);
	struct queue *q = new_queue(null_device.qp, FIRST_QP, UVERBS_ATTR_CREATE_QP_HANDLE, c.buf_addr, c.db_addr);
	if (!q)
		return ENOMEM;
	q->user_index = c.uidx;
	q->entries = c.rq_wqe_count;
	q->stride = 1 << c.rq_wqe_shift;
	q->send_ring = c.sq_buf_addr ? (void *)(uintptr_t)c.sq_buf_addr : q->ring + q->entries * q->stride;
	q->send_blocks = c.sq_wqe_count;
	q->uar = uar[c.bfreg_index % UARS];
	out(UVERBS_ATTR_CREATE_QP_RESP_CAP, &cap, sizeof cap);
	out32(UVERBS_ATTR_CREATE_QP_RESP_QP_NUM, q->number);
	out32(UVERBS_ATTR_UHW_OUT, 0);
	return 0;
}

static int create_srq(void)
{
	struct mlx5_ib_create_srq c;
	in(UVERBS_ATTR_UHW_IN, &c, sizeof c);
	struct queue *q = new_queue(null_device.srq, FIRST_SRQ, UVERBS_ATTR_CREATE_SRQ_HANDLE, c.buf_addr, c.db_addr);
	if (!q)
		return ENOMEM;
	q->user_index = c.uidx;
	q->entries = in64(UVERBS_ATTR_CREATE_SRQ_MAX_WR) + 1; /* already a power of two */
	q->stride = 32;
	out32(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_WR, q->entries - 1);
	out32(UVERBS_ATTR_CREATE_SRQ_RESP_MAX_SGE, in64(UVERBS_ATTR_CREATE_SRQ_MAX_SGE));
	out32(UVERBS_ATTR_CREATE_SRQ_RESP_SRQ_NUM, q->number);
	out32(UVERBS_ATTR_UHW_OUT, q->number);
	return 0;
}

static int dispatch(void)
{
#define M(object, method) ((object) << 16 | (method))
	switch (M(hdr->object_id, hdr->method_id)) {
	case M(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_INVOKE_WRITE):
		return invoke_write();
	case M(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_GET_CONTEXT):
		return get_context();
	case M(UVERBS_OBJECT_DEVICE, UVERBS_METHOD_QUERY_PORT):
		return query_port();
	case M(UVERBS_OBJECT_ASYNC_EVENT, UVERBS_METHOD_ASYNC_EVENT_ALLOC):
		out_handle(UVERBS_ATTR_ASYNC_EVENT_ALLOC_FD_HANDLE, eventfd(0, EFD_CLOEXEC));
		return 0;
	case M(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_ALLOC):
		return alloc_uar();
	case M(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_CREATE):
		return create_cq();
	case M(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_CREATE):
		return create_qp();
	case M(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_CREATE):
		return create_srq();
	case M(UVERBS_OBJECT_CQ, UVERBS_METHOD_CQ_DESTROY):
		return destroy_queue(null_device.cq, UVERBS_ATTR_DESTROY_CQ_HANDLE, UVERBS_ATTR_DESTROY_CQ_RESP);
	case M(UVERBS_OBJECT_QP, UVERBS_METHOD_QP_DESTROY):
		return destroy_queue(null_device.qp, UVERBS_ATTR_DESTROY_QP_HANDLE, UVERBS_ATTR_DESTROY_QP_RESP);
	case M(UVERBS_OBJECT_SRQ, UVERBS_METHOD_SRQ_DESTROY):
		return destroy_queue(null_device.srq, UVERBS_ATTR_DESTROY_SRQ_HANDLE, UVERBS_ATTR_DESTROY_SRQ_RESP);
	case M(MLX5_IB_OBJECT_UAR, MLX5_IB_METHOD_UAR_OBJ_DESTROY):
	case M(UVERBS_OBJECT_MR, UVERBS_METHOD_MR_DESTROY):
	case M(UVERBS_OBJECT_PD, UVERBS_METHOD_PD_DESTROY):
		return 0;
	}
	return EPROTONOSUPPORT;
}

int ioctl(int fd, unsigned long req, ...)
{
	va_list ap;
	va_start(ap, req);
	void *arg = va_arg(ap, void *);
	va_end(ap);
	if (fd != dev_fd || req != RDMA_VERBS_IOCTL)
		return syscall(SYS_ioctl, fd, req, arg);

	hdr = arg;
	int err = dispatch();
	return err ? (errno = err, -1) : 0;
}

void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t off)
{
	if (fd < 0 || fd != dev_fd)
		return (void *)syscall(SYS_mmap, addr, len, prot, flags, fd, off);
	return uar[(off >> 12) % UARS] = (void *)syscall(SYS_mmap, NULL, len,
		PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
}

static const char *redirect(const char *path)
{
	return strncmp(path, "/dev/infiniband/", 16) ? path : "/dev/null";
}

int open(const char *path, int flags, ...)
{
	va_list ap;
	va_start(ap, flags);
	int mode = va_arg(ap, int);
	va_end(ap);
	int fd = syscall(SYS_openat, AT_FDCWD, redirect(path), flags, mode);
	if (redirect(path) != path)
		dev_fd = fd;
	return fd;
}

int stat(const char *path, struct stat *st)
{
	return syscall(SYS_newfstatat, AT_FDCWD, redirect(path), st, 0);
}

/* What stat() is called in binaries built against glibc before 2.33. */
int __xstat(int version, const char *path, struct stat *st)
{
	(void)version;
	return stat(path, st);
}

/* With no RDMA netlink, libibverbs lists devices from SYSFS_PATH. */
int socket(int domain, int type, int protocol)
{
	if (domain == AF_NETLINK && protocol == NETLINK_RDMA)
		return errno = EPROTONOSUPPORT, -1;
	return syscall(SYS_socket, domain, type, protocol);
}
