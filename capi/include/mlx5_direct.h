/*
 * mlx5-direct: a kernel-bypass driver for NVIDIA ConnectX cards. docs/c-api.md is the manual.
 *
 * - A call that can fail returns an mlx5d_status, and mlx5d_last_error() has the words.
 * - Handles may be closed in any order, once each. A call that fails to make one leaves NULL.
 * - A pointer must not be NULL, unless its call says so or its length is 0. The library keeps
 *   none past the call, unless the call's "Memory" line says so.
 * - Any handle may move between threads. Each call's "Threads" line says what may run at once.
 * - Options begin with their own sizeof, and a field of zero has its default. Other structs are
 *   passed with their sizeof, as `size`. So a struct can grow, and old programs still run.
 * - A callback must return normally: no exception, and no longjmp.
 * - Leave private fields as they are. Copying a whole struct is fine.
 */

#ifndef MLX5_DIRECT_H
#define MLX5_DIRECT_H

/* Generated from capi/src by `cargo xtask capi-test --bless`. */
#define MLX5_DIRECT_MAJOR 0
#define MLX5_DIRECT_MINOR 1
#define MLX5_DIRECT_PATCH 0


#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/**
 * As a time-out, waits without end. So does any negative number.
 */
#define MLX5D_FOREVER -1

/**
 * The context of a message that a queue pair took from an SRQ before it was closed. Test for it
 * before a context indexes a table.
 */
#define MLX5D_NO_CONTEXT UINT64_MAX

/**
 * The request succeeded.
 */
#define MLX5D_CAUSE_NONE 0

/**
 * Its queue pair had failed, or was disconnected or closed.
 */
#define MLX5D_CAUSE_FLUSHED 1

/**
 * The message was longer than the receive.
 */
#define MLX5D_CAUSE_LENGTH 2

/**
 * The memory is not of this protection domain, or does not allow the access.
 */
#define MLX5D_CAUSE_LOCAL_ACCESS 3

#define MLX5D_CAUSE_REMOTE_ACCESS 4

/**
 * The peer did not answer.
 */
#define MLX5D_CAUSE_RETRIES_EXHAUSTED 5

/**
 * The peer posted no receive in time.
 */
#define MLX5D_CAUSE_RECEIVER_NOT_READY 6

#define MLX5D_CAUSE_OTHER 7

/**
 * There is no event.
 */
#define MLX5D_EVENT_NONE 0

/**
 * The device, one of its queues, or a feed's line has failed.
 */
#define MLX5D_EVENT_FAILED 1

#define MLX5D_EVENT_LINK_UP 2

#define MLX5D_EVENT_LINK_DOWN 3

#define MLX5D_EVENT_ESTABLISHED 4

#define MLX5D_EVENT_DISCONNECTED 5

#define MLX5D_EVENT_ADDRESS_CHANGED 6

/**
 * An event that this API has no name for.
 */
#define MLX5D_EVENT_OTHER 7

/**
 * Every frame, ARP and ssh included. `to` is not read.
 */
#define MLX5D_FLOW_ALL 256

#define MLX5D_FLOW_UDP 17

#define MLX5D_FLOW_TCP 6

/**
 * The length of the form in which an `mlx5d_remote` travels.
 */
#define MLX5D_REMOTE_BYTES 20

/**
 * Receives and reads may land in it.
 */
#define MLX5D_ACCESS_LOCAL_WRITE 1

#define MLX5D_ACCESS_REMOTE_WRITE 2

#define MLX5D_ACCESS_REMOTE_READ 4

#define MLX5D_ACCESS_REMOTE_ATOMIC 8

/**
 * The card's PCIe accesses may pass each other, so only a completion shows that data has landed.
 */
#define MLX5D_ACCESS_RELAXED_ORDERING 1048576

#define MLX5D_QP_RC 0

#define MLX5D_QP_UC 1

/**
 * Ethernet frames. It needs `CAP_NET_RAW`.
 */
#define MLX5D_QP_RAW_PACKET 2

/**
 * The length of one end of a connection, as `mlx5d_qp_endpoint` writes it.
 */
#define MLX5D_ENDPOINT_BYTES 32

#define MLX5D_OP_SEND 1

#define MLX5D_OP_WRITE 2

#define MLX5D_OP_READ 3

#define MLX5D_OP_COMPARE_SWAP 4

#define MLX5D_OP_FETCH_ADD 5

/**
 * Sends one Ethernet frame on a raw packet queue pair. It completes as `MLX5D_OP_SEND`.
 */
#define MLX5D_OP_FRAME 6

/**
 * In completions only, as are those below.
 */
#define MLX5D_OP_RECEIVE 7

/**
 * The peer's write with immediate data used up a receive.
 */
#define MLX5D_OP_WRITE_RECEIVED 8

#define MLX5D_OP_OTHER 9

/**
 * A post was refused as `MLX5D_FULL`, and injected requests have now made room.
 */
#define MLX5D_OP_ROOM_TO_SEND 10

/**
 * Asks for no CQE. The request completes with a later signalled one, or after `mlx5d_flush`.
 */
#define MLX5D_UNSIGNALLED 1

/**
 * Asks for a CQE even in the middle of a burst.
 */
#define MLX5D_SIGNALLED 2

/**
 * Holds the request back until earlier reads and atomics have finished.
 */
#define MLX5D_FENCE 4

/**
 * Wakes a peer that waits for solicited completions only.
 */
#define MLX5D_SOLICITED 8

/**
 * The send or write carries `immediate`.
 */
#define MLX5D_IMMEDIATE 16

/**
 * The card fills in the frame's IPv4 and UDP or TCP checksums.
 */
#define MLX5D_CHECKSUMS 32

/**
 * It works on a thread of its own, by the host's clock.
 */
#define MLX5D_FABRIC_RUNNING 0

/**
 * It works only when told to, and in calls that wait. A seed makes a run repeat.
 */
#define MLX5D_FABRIC_STEPPED 1

/**
 * It answers commands and never works, for measuring the driver.
 */
#define MLX5D_FABRIC_NULL 2

#define MLX5D_FAULT_LINK_DOWN 1

/**
 * Ends `LINK_DOWN`, `SILENCE` and `POWER_LOSS`.
 */
#define MLX5D_FAULT_LINK_UP 2

#define MLX5D_FAULT_SILENCE 3

#define MLX5D_FAULT_POWER_LOSS 4

#define MLX5D_FAULT_LOSE_PACKETS 5

#define MLX5D_FAULT_RECEIVER_NOT_READY 6

#define MLX5D_FAULT_RETRIES_EXHAUSTED 7

#define MLX5D_FAULT_REMOTE_ACCESS 8

#define MLX5D_FAULT_LOCAL_PROTECTION 9

#define MLX5D_FAULT_UNACKNOWLEDGED_WRITE 10

#define MLX5D_FAULT_TORN_WRITE 11

/**
 * The seed picks the queue pair.
 */
#define MLX5D_FAULT_QP_FATAL 12

/**
 * The seed picks the completion queue.
 */
#define MLX5D_FAULT_CQ_ERROR 13

#define MLX5D_FAULT_REMOVAL 14

#define MLX5D_QUEUES_CQ 0

/**
 * Frame queues and the lines of feeds too.
 */
#define MLX5D_QUEUES_QP 1

#define MLX5D_QUEUES_SRQ 2

#define MLX5D_TAG_SENT 1

#define MLX5D_TAG_RECEIVED 2

#define MLX5D_TAG_PEER_FAILED 3

/**
 * The peer can send no more until some of its waiting messages are received.
 */
#define MLX5D_TAG_PEER_HELD_BACK 4

#define MLX5D_TAG_OTHER 5

/**
 * A send or an injection that was refused for lack of room can be tried again.
 */
#define MLX5D_TAG_ROOM_TO_SEND 6

/**
 * The length of one side of a peering, as `mlx5d_tags_add_peer` writes it.
 */
#define MLX5D_PEER_ADDRESS_BYTES 76

/**
 * What a call returns. After any but `MLX5D_OK`, `mlx5d_last_error` says what to do. Later
 * versions may add codes.
 */
typedef enum mlx5d_status {
  MLX5D_OK = 0,
  /**
   * A null handle, an unknown constant, a length past its buffer, or another bad argument.
   */
  MLX5D_INVALID = 1,
  /**
   * The queue has no room. Poll, and post again.
   */
  MLX5D_FULL = 2,
  /**
   * The pool has too few free buffers.
   */
  MLX5D_EMPTY = 3,
  /**
   * The queue did not take the request, for another reason than room.
   */
  MLX5D_REFUSED = 4,
  /**
   * A request, a queue pair or a completion queue has failed.
   */
  MLX5D_FAILED = 5,
  MLX5D_TIMED_OUT = 6,
  MLX5D_DISCONNECTED = 7,
  /**
   * Nobody listens there, or the listener refused.
   */
  MLX5D_REJECTED = 8,
  MLX5D_UNREACHABLE = 9,
  MLX5D_NO_DEVICE = 10,
  MLX5D_DEVICE_REMOVED = 11,
  MLX5D_UNSUPPORTED = 12,
  /**
   * Memory, locked memory or a limit of the card has run out.
   */
  MLX5D_NO_RESOURCES = 13,
  /**
   * The queue pair is not in the state that the call needs.
   */
  MLX5D_WRONG_STATE = 14,
  /**
   * Any other failure, such as the kernel's. See `mlx5d_last_errno`.
   */
  MLX5D_SYSTEM = 15,
  /**
   * The library panicked. Close the handles that the call was given.
   */
  MLX5D_PANIC = 16,
  /**
   * A tagged receive was cancelled.
   */
  MLX5D_CANCELLED = 17,
} mlx5d_status;

/**
 * An order: a request that is ready to go, any number of times.
 */
typedef struct mlx5d_armed mlx5d_armed;

/**
 * One buffer of a pool. A post takes it, and the request's completion gives it back.
 */
typedef struct mlx5d_buffer mlx5d_buffer;

/**
 * One software card.
 */
typedef struct mlx5d_card mlx5d_card;

/**
 * Reads a card's PTP clock and converts its timestamps, with no system call.
 */
typedef struct mlx5d_clock mlx5d_clock;

/**
 * A completion queue.
 */
typedef struct mlx5d_cq mlx5d_cq;

/**
 * An open card.
 */
typedef struct mlx5d_device mlx5d_device;

/**
 * Software cards and the network between them, inside this process.
 */
typedef struct mlx5d_fabric mlx5d_fabric;

/**
 * Multicast subscriptions over lines such as an exchange's A and B.
 */
typedef struct mlx5d_feed mlx5d_feed;

/**
 * A rule that steers frames into a queue pair or a frame queue.
 */
typedef struct mlx5d_flow mlx5d_flow;

/**
 * The fastest way to receive frames: a ring with its own buffers and CQ, which keeps itself full.
 */
typedef struct mlx5d_frame_queue mlx5d_frame_queue;

/**
 * The control side of a connection.
 */
typedef struct mlx5d_link mlx5d_link;

/**
 * Pieces of memory for one request or one run. A post takes it, and the completion gives it back.
 */
typedef struct mlx5d_list mlx5d_list;

/**
 * Listens for connections. RDMA's ports are apart from TCP's.
 */
typedef struct mlx5d_listener mlx5d_listener;

/**
 * A protection domain: a queue pair can use only the memory of its own.
 */
typedef struct mlx5d_pd mlx5d_pd;

/**
 * Registered buffers of one size.
 */
typedef struct mlx5d_pool mlx5d_pool;

/**
 * A queue pair and its send queue. Its receive queue has a handle of its own, so that another
 * thread can have it.
 */
typedef struct mlx5d_qp mlx5d_qp;

/**
 * A queue pair's own receive queue, or a shared one (an SRQ).
 */
typedef struct mlx5d_receiver mlx5d_receiver;

/**
 * Registered memory that peers may read and write.
 */
typedef struct mlx5d_region mlx5d_region;

/**
 * The places in a peer's memory that the pieces of a run go to or come from.
 */
typedef struct mlx5d_remotes mlx5d_remotes;

/**
 * The way to a peer that has no connection yet: one that was resolved, or one that asked a listener.
 */
typedef struct mlx5d_route mlx5d_route;

/**
 * Names a subscription of a feed.
 */
typedef struct mlx5d_subscription mlx5d_subscription;

/**
 * The connection behind one peer of a tag endpoint.
 */
typedef struct mlx5d_tag_link mlx5d_tag_link;

/**
 * Sends and receives by tag, with many peers. A peer is a number that is never 0.
 */
typedef struct mlx5d_tags mlx5d_tags;

/**
 * The result of one request.
 */
typedef struct mlx5d_completion {
  uint64_t id;
  /**
   * The queue pair's `context`, or `MLX5D_NO_CONTEXT`.
   */
  uint64_t context;
  /**
   * The request's buffer or NULL, whether it succeeded or failed. The caller posts or closes it.
   */
  struct mlx5d_buffer *buffer;
  /**
   * Its list or NULL, likewise.
   */
  struct mlx5d_list *list;
  /**
   * The message that arrived in a buffer, or NULL.
   */
  const uint8_t *data;
  /**
   * The bytes that arrived, for a receive of any kind.
   */
  size_t len;
  /**
   * For `mlx5d_clock_time`. It is 0 if the request failed or had no CQE of its own.
   */
  uint64_t timestamp;
  /**
   * One of `MLX5D_OP_*`.
   */
  uint32_t op;
  /**
   * One of `MLX5D_CAUSE_*`. `mlx5d_completion_check` has the words for a failure.
   */
  uint32_t cause;
  uint32_t qp_number;
  uint32_t immediate;
  bool has_immediate;
  /**
   * Private.
   */
  uint64_t detail[7];
} mlx5d_completion;

/**
 * Reads a message where it landed. `context` is its queue pair's, or `MLX5D_NO_CONTEXT`. The bytes
 * last until it returns.
 */
typedef void (*mlx5d_on_message)(void *user, uint64_t context, const uint8_t *data, size_t len);

/**
 * Reads a completion, which lasts until it returns. Its `buffer` and `list` are the caller's.
 */
typedef void (*mlx5d_on_completion)(void *user, const struct mlx5d_completion *completion);

/**
 * What is known of a device without opening it.
 */
typedef struct mlx5d_device_info {
  char name[64];
  char firmware[64];
  /**
   * Its PCI address, or empty.
   */
  char bus_address[32];
  /**
   * Its first network interface, or empty.
   */
  char interface_name[32];
  uint64_t guid;
  /**
   * -1 if it has none.
   */
  int32_t numa_node;
  bool is_simulated;
} mlx5d_device_info;

/**
 * A port as it was when queried.
 */
typedef struct mlx5d_port_info {
  uint32_t mtu_bytes;
  uint32_t megabits_per_second;
  bool is_active;
  bool is_ethernet;
} mlx5d_port_info;

/**
 * How a feed makes its lines. Zero is each field's default.
 */
typedef struct mlx5d_feed_options {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  /**
   * The longest frame. By default it follows the interface's MTU.
   */
  size_t max_frame;
  uint32_t port;
  /**
   * How many frames a line holds between polls.
   */
  uint32_t depth;
} mlx5d_feed_options;

/**
 * A datagram of a feed, where the card put it. Later versions may add fields.
 */
typedef struct mlx5d_packet {
  /**
   * What follows the UDP header.
   */
  const uint8_t *payload;
  size_t len;
  /**
   * The whole frame, from its destination MAC address on.
   */
  const uint8_t *frame;
  size_t frame_len;
  /**
   * Its subscription's.
   */
  uint64_t tag;
  /**
   * For `mlx5d_clock_time`.
   */
  uint64_t timestamp;
  uint32_t line;
} mlx5d_packet;

/**
 * Reads a packet, which lasts until it returns.
 */
typedef void (*mlx5d_on_packet)(void *user, const struct mlx5d_packet *packet);

/**
 * What has become of a line's frames.
 */
typedef struct mlx5d_line_statistics {
  uint64_t frames;
  /**
   * Those that arrived and were not delivered, such as for a bad checksum.
   */
  uint64_t discards;
  /**
   * Those that found the ring full, or -1 if there may be some that the card did not count.
   */
  int64_t drops;
  /**
   * Those that wait for a poll.
   */
  uint32_t backlog;
} mlx5d_line_statistics;

/**
 * How to make a frame queue. Zero is each field's default.
 */
typedef struct mlx5d_frame_queue_options {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  /**
   * The longest frame. By default it follows the MTU of the card's interfaces.
   */
  size_t max_frame;
  uint32_t port;
  /**
   * How many frames, or strides, it holds between polls.
   */
  uint32_t depth;
  /**
   * Packs frames into large buffers, in strides of this many bytes: a power of two from 64.
   */
  uint32_t stride;
  /**
   * Not zero to let the card compress CQEs, which costs their frames their timestamps.
   */
  uint32_t compression;
} mlx5d_frame_queue_options;

/**
 * A frame, where the card put it.
 */
typedef struct mlx5d_frame {
  /**
   * From its destination MAC address on.
   */
  const uint8_t *data;
  size_t len;
  /**
   * For `mlx5d_clock_time`. It is 0 if its CQE was compressed.
   */
  uint64_t timestamp;
  /**
   * Whether it is UDP or TCP, and the card has found both of its checksums good.
   */
  bool is_verified;
} mlx5d_frame;

/**
 * Says that neither the library nor the card will touch the caller's memory again. It runs once,
 * in whichever call ends the last use. It may be NULL for memory that is never freed.
 */
typedef void (*mlx5d_on_release)(void *user);

/**
 * How to make a pool.
 */
typedef struct mlx5d_pool_options {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  size_t count;
  size_t buffer_size;
  /**
   * Of each buffer.
   */
  size_t alignment;
  /**
   * The caller's own memory to cut the buffers from, or NULL for the library to allocate.
   */
  void *memory;
  size_t memory_len;
  mlx5d_on_release release;
  void *user;
  /**
   * Not zero if peers may read the whole pool.
   */
  uint64_t remote_read;
} mlx5d_pool_options;

/**
 * A buffer with its bytes. This struct will not grow.
 */
typedef struct mlx5d_span {
  struct mlx5d_buffer *buffer;
  uint8_t *data;
  /**
   * The buffer's size when it is taken. Lower it to send less.
   */
  size_t len;
} mlx5d_span;

/**
 * How a peer reaches some memory. This struct will not grow.
 */
typedef struct mlx5d_remote {
  uint64_t address;
  uint64_t len;
  uint32_t key;
} mlx5d_remote;

/**
 * The memory of a request. Set one of the four pointers, or none for an empty inline message.
 * This struct will not grow.
 */
typedef struct mlx5d_memory {
  /**
   * Inline data, which the post copies. It must fit the queue pair's `max_inline`.
   */
  const void *bytes;
  /**
   * A post that succeeds takes it.
   */
  struct mlx5d_buffer *buffer;
  /**
   * The caller keeps it.
   */
  const struct mlx5d_region *region;
  /**
   * All of its pieces, whatever `offset` and `len` say. A post that succeeds takes it.
   */
  struct mlx5d_list *list;
  /**
   * Where the range starts, in a buffer or a region.
   */
  size_t offset;
  size_t len;
} mlx5d_memory;

/**
 * How to reach a peer. Zero is each field's default.
 */
typedef struct mlx5d_path_options {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  /**
   * How long to wait for an acknowledgement, at least.
   */
  uint64_t ack_timeout_ns;
  uint32_t port;
  /**
   * The index of the GID plus one. Zero picks a GID.
   */
  uint32_t gid_index_plus_one;
  uint32_t mtu_bytes;
  /**
   * How often a packet is sent before its request fails: 1 to 8.
   */
  uint32_t attempts;
  uint32_t service_level;
  uint32_t traffic_class;
} mlx5d_path_options;

/**
 * How to make a queue pair. Zero is each field's default: RC, 128 deep each way.
 */
typedef struct mlx5d_qp_options {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  /**
   * It comes back in each completion.
   */
  uint64_t context;
  /**
   * An SRQ to receive on, which no other thread may be using during the call.
   */
  const struct mlx5d_receiver *srq;
  const struct mlx5d_path_options *path;
  /**
   * One of `MLX5D_QP_*`.
   */
  uint32_t transport;
  /**
   * What the peer may do to regions that allow it: a sum of `MLX5D_ACCESS_REMOTE_*`.
   */
  uint32_t access;
  uint32_t send_depth;
  uint32_t receive_depth;
  uint32_t max_inline;
  /**
   * The most pieces in the list of one send, write or read.
   */
  uint32_t send_segments;
  uint32_t receive_segments;
  /**
   * Zero.
   */
  uint32_t reserved;
} mlx5d_qp_options;

/**
 * One request for a send queue. Start from zeros.
 */
typedef struct mlx5d_request {
  /**
   * It comes back in the completion.
   */
  uint64_t id;
  /**
   * One of `MLX5D_OP_*`.
   */
  uint32_t op;
  /**
   * A sum of `MLX5D_UNSIGNALLED` and the flags that follow it.
   */
  uint32_t flags;
  /**
   * What is sent, or where a read or an atomic's old value lands.
   */
  struct mlx5d_memory memory;
  /**
   * For writes, reads and atomics.
   */
  struct mlx5d_remote remote;
  /**
   * What an atomic adds or swaps in.
   */
  uint64_t operand;
  uint64_t compare;
  uint32_t immediate;
  /**
   * Zero.
   */
  uint32_t reserved;
} mlx5d_request;

/**
 * What is wrong with a path. Probabilities go from 0 to 1, and a `loss` of 1 is a partition.
 */
typedef struct mlx5d_impairment {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  uint64_t delay_ns;
  double loss;
  double duplication;
  double reordering;
  /**
   * The longest that a reordered packet is held back.
   */
  uint64_t reordering_ns;
} mlx5d_impairment;

/**
 * Where a queue lies in this process, for a test that reads the driver's bytes. What it lacks is 0.
 */
typedef struct mlx5d_queue_memory {
  /**
   * Of CQEs, or of receive WQEs.
   */
  size_t ring;
  size_t send_ring;
  size_t doorbell_record;
  size_t uar;
  uint32_t entries;
  uint32_t stride;
  uint32_t send_entries;
  uint32_t number;
  uint32_t user_index;
} mlx5d_queue_memory;

/**
 * How to make a tag endpoint. Zero is each field's default.
 */
typedef struct mlx5d_tag_options {
  /**
   * `sizeof` this struct.
   */
  size_t size;
  const struct mlx5d_path_options *path;
  /**
   * How often a silent peer is probed.
   */
  uint64_t keepalive_ns;
  /**
   * The most peers, and the most receives and sends that are pending at once.
   */
  uint32_t peers;
  uint32_t receives;
  uint32_t sends;
  /**
   * The peer reads a longer message, through a key that opens only its bytes.
   */
  uint32_t eager_limit;
  /**
   * How long a peer that has sent nothing has to connect its side, before it is probed too.
   */
  uint64_t connect_timeout_ns;
} mlx5d_tag_options;

/**
 * Names one receive, for cancelling it.
 */
typedef struct mlx5d_tag_receive {
  /**
   * Private.
   */
  uint64_t detail[2];
} mlx5d_tag_receive;

/**
 * A message without its data. This struct will not grow.
 */
typedef struct mlx5d_envelope {
  /**
   * 0 if there is no message.
   */
  uint64_t peer;
  uint64_t tag;
  size_t len;
} mlx5d_envelope;

/**
 * A finished send or receive, or news of a peer.
 */
typedef struct mlx5d_tag_event {
  uint64_t id;
  struct mlx5d_envelope envelope;
  /**
   * The operation's buffer or NULL, whether it succeeded or failed. The caller posts or closes it.
   */
  struct mlx5d_buffer *buffer;
  /**
   * The message, if it is in that buffer. Otherwise NULL.
   */
  const uint8_t *data;
  /**
   * One of `MLX5D_TAG_*`.
   */
  uint32_t kind;
  /**
   * `mlx5d_tag_event_check` says why not.
   */
  bool is_ok;
  /**
   * Private.
   */
  uint64_t detail[9];
} mlx5d_tag_event;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

/**
 * Maps a device's clock.
 *
 * Memory: the caller closes `*clock`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_clock_open(const struct mlx5d_device *device, struct mlx5d_clock **clock);

/**
 * Gives the card's time, which under `ptp4l` is usually TAI. It costs three reads across PCIe.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_clock_now(const struct mlx5d_clock *clock, uint64_t *nanos);

/**
 * Converts the `timestamp` of one of this card's completions or packets. It refuses 0, which
 * stands for no stamp.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_clock_time(const struct mlx5d_clock *clock,
                                   uint64_t timestamp,
                                   uint64_t *nanos);

/**
 * Closes it. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_clock_close(struct mlx5d_clock *clock);

/**
 * Finds the route to `"host:port"` or `"[ipv6]:port"`, and waits for it. With a NULL `pd`, the
 * route picks the device. The software card needs a `pd`.
 *
 * Memory: the caller closes `*route`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_resolve(const struct mlx5d_pd *pd,
                                const char *address,
                                struct mlx5d_route **route);

/**
 * Listens on `"address:port"`. `0.0.0.0` or `[::]` is every device, and port 0 is any. `pd` may be
 * NULL, except on the software card.
 *
 * Memory: the caller closes `*listener`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_listen(const struct mlx5d_pd *pd,
                               const char *address,
                               struct mlx5d_listener **listener);

/**
 * Gives the port that it listens on.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `listener`.
 */
enum mlx5d_status mlx5d_listener_port(struct mlx5d_listener *listener, uint16_t *port);

/**
 * Waits for a peer to ask for a connection. With a time-out of 0 it only looks.
 *
 * Memory: the caller closes `*route`.
 * Threads: one at a time for `listener`.
 */
enum mlx5d_status mlx5d_listener_next(struct mlx5d_listener *listener,
                                      int64_t timeout_ns,
                                      struct mlx5d_route **route);

/**
 * Gives a descriptor that is readable when a peer may be asking.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `listener`.
 */
enum mlx5d_status mlx5d_listener_fd(struct mlx5d_listener *listener, int32_t *fd);

/**
 * Closes it. Its connections go on. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_listener_close(struct mlx5d_listener *listener);

/**
 * Gives a protection domain on the route's device, in which to make the queue pair.
 *
 * Memory: the caller closes `*pd`.
 * Threads: one at a time for `route`.
 */
enum mlx5d_status mlx5d_route_pd(struct mlx5d_route *route, struct mlx5d_pd **pd);

/**
 * Gives the private data of a peer that asked a listener, padded with zeros.
 *
 * Memory: the bytes are the route's, until it is used or closed.
 * Threads: one at a time for `route`.
 */
enum mlx5d_status mlx5d_route_data(struct mlx5d_route *route, const uint8_t **data, size_t *len);

/**
 * Sets how long the peer's host may be silent before the connection fails, which is 15 s by default.
 * With `MLX5D_FOREVER` that host is never probed.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `route`.
 */
enum mlx5d_status mlx5d_route_peer_timeout(struct mlx5d_route *route,
                                           int64_t timeout_ns);

/**
 * Asks for the connection or accepts it, for a new RC queue pair, without waiting. Post receives
 * first. The peer gets up to 56 bytes of `data` in a request, or 196 in an acceptance. It uses the
 * route up.
 *
 * Memory: the caller closes `*link`. The caller still closes the route.
 * Threads: one at a time for `route` and for `qp`.
 */
enum mlx5d_status mlx5d_route_start(struct mlx5d_route *route,
                                    struct mlx5d_qp *qp,
                                    const void *data,
                                    size_t len,
                                    struct mlx5d_link **link);

/**
 * Closes it. A peer that asked and was not accepted is rejected. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_route_close(struct mlx5d_route *route);

/**
 * Waits for the end of the handshake.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_link_establish(struct mlx5d_link *link);

/**
 * Gives the peer's private data, padded with zeros.
 *
 * Memory: the bytes are the link's, until the next call on it.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_link_data(struct mlx5d_link *link, const uint8_t **data, size_t *len);

/**
 * Writes the peer's `"address:port"`. 64 bytes hold any.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_link_peer(struct mlx5d_link *link, char *address, size_t len);

/**
 * Gives the next `MLX5D_EVENT_*`, without waiting. A failure closes the connection.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_link_next_event(struct mlx5d_link *link, uint32_t *event);

/**
 * Gives a descriptor that is readable when the link may have an event.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_link_fd(struct mlx5d_link *link, int32_t *fd);

/**
 * Reads all events, and fails if the connection has ended. A loop that only polls cannot see the
 * peer go, so it calls this now and then.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_link_check(struct mlx5d_link *link);

/**
 * Closes it. That ends the connection at once, so first wait for the completion of the last send,
 * or of an `mlx5d_nop`. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_link_close(struct mlx5d_link *link);

/**
 * Fails with `MLX5D_FAILED` if the request did, so that `mlx5d_last_error` says why.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_completion_check(const struct mlx5d_completion *completion);

/**
 * Creates a completion queue for queues whose depths add up to at most `capacity`.
 *
 * Memory: the caller closes `*cq`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_cq_create(const struct mlx5d_device *device,
                                  uint32_t capacity,
                                  struct mlx5d_cq **cq);

/**
 * Takes up to `capacity` completions, without waiting or entering the kernel. Poll until `*count`
 * is 0 to be sure that the queue is empty.
 *
 * Memory: the caller gets each completion's `buffer` and `list`.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_poll(struct mlx5d_cq *cq,
                                struct mlx5d_completion *completions,
                                size_t size,
                                size_t capacity,
                                size_t *count);

/**
 * As `mlx5d_cq_poll`, but a send or write that succeeded is only counted, in `*sent`. The two
 * counts add up to at most `capacity`.
 *
 * Memory: the buffers of those that are counted go back to their pools, and their lists are
 * closed. The caller gets the rest.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_reap(struct mlx5d_cq *cq,
                                struct mlx5d_completion *completions,
                                size_t size,
                                size_t capacity,
                                size_t *count,
                                size_t *sent);

/**
 * Takes up to `most` completions, and posts each receive again once it has been read, so a queue
 * that was filled once stays full. Another receiver's are shown too, and posted again at its next
 * turn here. A message or frame in a buffer goes to `on_message`, unless that is NULL, the message
 * is empty or it has immediate data. All else goes to `on_completion`. The callbacks may post
 * sends, but must not use `cq` or `receiver`.
 *
 * Memory: a receive that is posted again stays the queue's, and its `buffer` is NULL.
 * Threads: one at a time for `cq` and for `receiver`.
 */
enum mlx5d_status mlx5d_cq_poll_in_place(struct mlx5d_cq *cq,
                                         struct mlx5d_receiver *receiver,
                                         size_t most,
                                         mlx5d_on_message on_message,
                                         mlx5d_on_completion on_completion,
                                         void *user,
                                         size_t *count);

/**
 * Sleeps until there is a completion. After a failure of the device or the queue, it gives back
 * every outstanding request and then fails.
 *
 * Memory: the caller gets the completion's `buffer` and `list`.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_wait(struct mlx5d_cq *cq,
                                int64_t timeout_ns,
                                struct mlx5d_completion *completion,
                                size_t size);

/**
 * Gives it at least that capacity, which may be less than before if its queues still fit. They go
 * on running, and the completions that wait keep their order.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_resize(struct mlx5d_cq *cq, uint32_t capacity);

/**
 * Clears the descriptor, and has the next completion make it readable. Arm, then poll until empty,
 * then sleep: in that order no wake-up is missed.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_arm(struct mlx5d_cq *cq, bool solicited_only);

/**
 * Gives the descriptor to sleep on after `mlx5d_cq_arm`.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_fd(struct mlx5d_cq *cq, int32_t *fd);

/**
 * Fails if the queue or its device has. Polls then give back every outstanding request. It enters
 * the kernel.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `cq`.
 */
enum mlx5d_status mlx5d_cq_check(struct mlx5d_cq *cq);

/**
 * Closes it. That fails the queue pairs that would take messages for nobody: those that take an
 * SRQ's receives on it, and RC ones that have receives outstanding on it. The memory of requests that
 * were never polled goes back once their queue pairs are closed. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_cq_close(struct mlx5d_cq *cq);

/**
 * Describes up to `capacity` devices, and sets `*count` to how many there are. If there is none it
 * fails, and says what is missing.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_list(struct mlx5d_device_info *infos,
                                    size_t size,
                                    size_t capacity,
                                    size_t *count);

/**
 * Opens a device by its name (`mlx5_0`), PCI address, node or network interface.
 *
 * Memory: the caller closes `*device`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_open(const char *name, struct mlx5d_device **device);

/**
 * Describes an open device.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_describe(const struct mlx5d_device *device,
                                        struct mlx5d_device_info *info,
                                        size_t size);

/**
 * Queries a port. Most devices have only port 1.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_port(const struct mlx5d_device *device,
                                    uint32_t port,
                                    struct mlx5d_port_info *info,
                                    size_t size);

/**
 * Fails once the device has been removed or has failed.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_check(const struct mlx5d_device *device);

/**
 * Gives the next `MLX5D_EVENT_*`, without waiting. After `MLX5D_EVENT_FAILED`, the `_check` calls
 * say what failed and why.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_next_event(const struct mlx5d_device *device, uint32_t *event);

/**
 * Gives a descriptor that is readable when the device has an event.
 *
 * Memory: the descriptor stays the library's.
 * Threads: any.
 */
enum mlx5d_status mlx5d_device_fd(const struct mlx5d_device *device, int32_t *fd);

/**
 * Closes it. What was made from it stays usable. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_device_close(struct mlx5d_device *device);

/**
 * Creates a protection domain.
 *
 * Memory: the caller closes `*pd`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_pd_create(const struct mlx5d_device *device, struct mlx5d_pd **pd);

/**
 * Gives a new handle to the domain's device.
 *
 * Memory: the caller closes `*device`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_pd_device(const struct mlx5d_pd *pd, struct mlx5d_device **device);

/**
 * Closes it. What was made from it stays usable. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_pd_close(struct mlx5d_pd *pd);

/**
 * Creates a feed with no lines. `options` may be NULL.
 *
 * Memory: the caller closes `*feed`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_feed_create(const struct mlx5d_feed_options *options,
                                    struct mlx5d_feed **feed);

/**
 * Adds a line on the card's interface, or on one above it such as a VLAN. Lines are numbered from
 * 0. It needs `CAP_NET_RAW`.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_add_line(struct mlx5d_feed *feed,
                                      const struct mlx5d_device *device,
                                      const char *interface_name,
                                      uint32_t *line);

/**
 * Takes the datagrams of `"group:port"` from one source address, or from any if `source` is NULL.
 * `subscription` may be NULL, for one that lasts as long as the feed.
 *
 * Memory: the caller closes `*subscription`.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_subscribe(struct mlx5d_feed *feed,
                                       uint32_t line,
                                       const char *group,
                                       const char *source,
                                       uint64_t tag,
                                       struct mlx5d_subscription **subscription);

/**
 * Ends a subscription, unless it has ended. None of its datagrams is delivered afterwards.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_unsubscribe(struct mlx5d_feed *feed,
                                         const struct mlx5d_subscription *subscription);

/**
 * Closes it. That does not unsubscribe. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_subscription_close(struct mlx5d_subscription *subscription);

/**
 * Takes up to `most` frames from each line, and shows their datagrams to `on_packet`, which must
 * not use `feed`. It is empty when `*count` is 0.
 *
 * Memory: the packets stay the feed's.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_poll(struct mlx5d_feed *feed,
                                  size_t most,
                                  mlx5d_on_packet on_packet,
                                  void *user,
                                  size_t *count);

/**
 * Gives a line's counts. It asks the firmware, so keep it off the hot path.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_statistics(struct mlx5d_feed *feed,
                                        uint32_t line,
                                        struct mlx5d_line_statistics *statistics,
                                        size_t size);

/**
 * Gives the next `MLX5D_EVENT_*` and its line, without waiting. With `MLX5D_EVENT_FAILED` it also
 * returns that line's error.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_next_event(struct mlx5d_feed *feed, uint32_t *event, uint32_t *line);

/**
 * Sleeps until there is a frame or an event.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_wait(struct mlx5d_feed *feed, int64_t timeout_ns);

/**
 * Clears the descriptor, and has the next frame or event make it readable.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_arm(struct mlx5d_feed *feed);

/**
 * Gives the descriptor to sleep on after `mlx5d_feed_arm`.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `feed`.
 */
enum mlx5d_status mlx5d_feed_fd(struct mlx5d_feed *feed, int32_t *fd);

/**
 * Closes it. That leaves its groups. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_feed_close(struct mlx5d_feed *feed);

/**
 * Creates a frame queue with no rule yet. `options` may be NULL. It needs `CAP_NET_RAW`.
 *
 * Memory: the caller closes `*queue`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_frame_queue_create(const struct mlx5d_device *device,
                                           const struct mlx5d_frame_queue_options *options,
                                           struct mlx5d_frame_queue **queue);

/**
 * Takes up to `capacity` frames, without waiting or entering the kernel. `*count` is 0 only if the
 * queue is empty. One that has failed gives nothing, so check it when it is idle.
 *
 * Memory: the frames stay the queue's, and last until it is next polled, armed, waited for or closed.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_poll(struct mlx5d_frame_queue *queue,
                                         struct mlx5d_frame *frames,
                                         size_t size,
                                         size_t capacity,
                                         size_t *count);

/**
 * Says how many frames have been longer than `max_frame`, and so lost.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_too_long(struct mlx5d_frame_queue *queue, uint64_t *count);

/**
 * Sleeps until a poll may give a frame. It fails if the queue has stopped.
 *
 * Memory: the frames of the last poll go back to the card.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_wait(struct mlx5d_frame_queue *queue, int64_t timeout_ns);

/**
 * Clears the descriptor, and has the next frame make it readable. Arm, then poll until empty, then
 * sleep.
 *
 * Memory: the frames of the last poll go back to the card.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_arm(struct mlx5d_frame_queue *queue);

/**
 * Gives the descriptor to sleep on after `mlx5d_frame_queue_arm`.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_fd(struct mlx5d_frame_queue *queue, int32_t *fd);

/**
 * Fails if the queue or its device has, and then it will receive nothing more. It enters the kernel.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_check(struct mlx5d_frame_queue *queue);

/**
 * Closes it. Its rules go on taking their frames until they are closed too. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_frame_queue_close(struct mlx5d_frame_queue *queue);

/**
 * Steers the frames for `"address:port"` into a raw packet queue pair, and away from the kernel.
 * `protocol` is one of `MLX5D_FLOW_*`. An address or port of zero matches any.
 *
 * Memory: the caller closes `*flow`.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_flow_create(struct mlx5d_qp *qp,
                                    uint32_t protocol,
                                    const char *to,
                                    struct mlx5d_flow **flow);

/**
 * As `mlx5d_flow_create`, into a frame queue.
 *
 * Memory: the caller closes `*flow`.
 * Threads: one at a time for `queue`.
 */
enum mlx5d_status mlx5d_frame_queue_flow(struct mlx5d_frame_queue *queue,
                                         uint32_t protocol,
                                         const char *to,
                                         struct mlx5d_flow **flow);

/**
 * Closes it. Its traffic goes back to the kernel. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_flow_close(struct mlx5d_flow *flow);

/**
 * Creates a pool.
 *
 * Memory: the caller closes `*pool`. After a success, the options' `memory` is the library's until
 * it calls `release`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_pool_create(const struct mlx5d_pd *pd,
                                    const struct mlx5d_pool_options *options,
                                    struct mlx5d_pool **pool);

/**
 * Takes `count` buffers, or none and fails with `MLX5D_EMPTY`. They hold what they last held.
 *
 * Memory: the caller posts or closes each buffer.
 * Threads: one at a time for `pool`.
 */
enum mlx5d_status mlx5d_pool_take(struct mlx5d_pool *pool, struct mlx5d_span *spans, size_t count);

/**
 * Says how many buffers are free.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `pool`.
 */
enum mlx5d_status mlx5d_pool_available(struct mlx5d_pool *pool, size_t *count);

/**
 * Closes it. Its memory stays until every buffer has come back. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_pool_close(struct mlx5d_pool *pool);

/**
 * Describes the whole of a buffer that the caller holds, such as one from a completion.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `buffer`.
 */
enum mlx5d_status mlx5d_buffer_span(struct mlx5d_buffer *buffer, struct mlx5d_span *span);

/**
 * Gives a buffer back to its pool. NULL is ignored.
 *
 * Memory: the library takes the buffer.
 * Threads: any.
 */
enum mlx5d_status mlx5d_buffer_close(struct mlx5d_buffer *buffer);

/**
 * As `mlx5d_buffer_close`, for the buffer of each span.
 *
 * Memory: the library takes the buffers.
 * Threads: any.
 */
enum mlx5d_status mlx5d_spans_close(const struct mlx5d_span *spans, size_t count);

/**
 * Allocates and registers `len` zeroed bytes. `access` is a sum of `MLX5D_ACCESS_*`.
 *
 * Memory: the caller closes `*region`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_region_create(const struct mlx5d_pd *pd,
                                      size_t len,
                                      uint32_t access,
                                      struct mlx5d_region **region);

/**
 * Registers the caller's own memory, which must be writable.
 *
 * Memory: the caller closes `*region`. After a success, `memory` must stay mapped until the
 * library calls `release`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_region_register(const struct mlx5d_pd *pd,
                                        void *memory,
                                        size_t len,
                                        uint32_t access,
                                        mlx5d_on_release release,
                                        void *user,
                                        struct mlx5d_region **region);

/**
 * Copies bytes out of a region. A peer's write in progress may be seen in part.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_region_read(const struct mlx5d_region *region,
                                    size_t offset,
                                    void *into,
                                    size_t len);

/**
 * Copies bytes into a region.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_region_write(const struct mlx5d_region *region,
                                     size_t offset,
                                     const void *bytes,
                                     size_t len);

/**
 * Gives what a peer needs to reach the region. Its `address` is also where it lies in this
 * process.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_region_remote(const struct mlx5d_region *region,
                                      struct mlx5d_remote *remote);

/**
 * Closes it. It stays registered while a request or a list uses it. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_region_close(struct mlx5d_region *region);

/**
 * Writes the `MLX5D_REMOTE_BYTES` bytes that any architecture, and Rust, can read.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_remote_encode(const struct mlx5d_remote *remote,
                                      uint8_t *bytes,
                                      size_t len);

/**
 * Reads what `mlx5d_remote_encode` wrote.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_remote_decode(const uint8_t *bytes,
                                      size_t len,
                                      struct mlx5d_remote *remote);

/**
 * Creates a list with room for `capacity` pieces, or for 63 if that is fewer.
 *
 * Memory: the caller closes `*list`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_list_create(size_t capacity, struct mlx5d_list **list);

/**
 * Appends a range of a buffer or of a region.
 *
 * Memory: after a success the list holds the buffer, whose bytes the caller may still change
 * between posts.
 * Threads: one at a time for `list`.
 */
enum mlx5d_status mlx5d_list_push(struct mlx5d_list *list, const struct mlx5d_memory *piece);

/**
 * Closes a list, and gives its buffers back to their pools. NULL is ignored.
 *
 * Memory: the library takes the list.
 * Threads: any.
 */
enum mlx5d_status mlx5d_list_close(struct mlx5d_list *list);

/**
 * Creates a queue pair, which takes receives at once and sends once it is connected. The two CQs
 * may be the same, and `options` may be NULL. So may `receiver`, for one that receives nothing or
 * uses an SRQ.
 *
 * Memory: the caller closes `*qp`. The caller also closes `*receiver`. The queue pair lasts until
 * both are closed.
 * Threads: any, but not while another polls either CQ.
 */
enum mlx5d_status mlx5d_qp_create(const struct mlx5d_pd *pd,
                                  const struct mlx5d_qp_options *options,
                                  const struct mlx5d_cq *send_cq,
                                  const struct mlx5d_cq *receive_cq,
                                  struct mlx5d_qp **qp,
                                  struct mlx5d_receiver **receiver);

/**
 * Gives the number that its completions have.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_qp_number(struct mlx5d_qp *qp, uint32_t *number);

/**
 * Says how many more requests the send queue takes now.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_qp_room(struct mlx5d_qp *qp, uint32_t *requests);

/**
 * Writes the `MLX5D_ENDPOINT_BYTES` bytes that the peer needs in order to connect by hand.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_qp_endpoint(struct mlx5d_qp *qp, uint8_t *bytes, size_t len);

/**
 * Connects to the peer whose endpoint this is. The peer must connect too.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_qp_connect(struct mlx5d_qp *qp, const uint8_t *bytes, size_t len);

/**
 * Starts a raw packet queue pair, which has no peer.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_qp_activate(struct mlx5d_qp *qp);

/**
 * Fails, with the reason, if the queue pair or its device has. It enters the kernel.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_qp_check(struct mlx5d_qp *qp);

/**
 * Closes it. Once its receiver, link and flows are closed too, its outstanding requests are
 * discarded, and their buffers go back to their pools. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_qp_close(struct mlx5d_qp *qp);

/**
 * Creates a receive queue for many queue pairs, which name it in their options.
 *
 * Memory: the caller closes `*receiver`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_srq_create(const struct mlx5d_pd *pd,
                                   uint32_t depth,
                                   struct mlx5d_receiver **receiver);

/**
 * Offers memory for the next message. A longer message fails the queue pair, but a longer frame
 * fails only this receive.
 *
 * Memory: after a success the queue has the buffer or list.
 * Threads: one at a time for `receiver`.
 */
enum mlx5d_status mlx5d_recv(struct mlx5d_receiver *receiver,
                             uint64_t id,
                             const struct mlx5d_memory *memory);

/**
 * Offers the whole of a buffer for the next message, for less than `mlx5d_recv` costs.
 *
 * Memory: after a success the queue has the buffer.
 * Threads: one at a time for `receiver`.
 */
enum mlx5d_status mlx5d_recv_buffer(struct mlx5d_receiver *receiver,
                                    uint64_t id,
                                    struct mlx5d_buffer *buffer);

/**
 * Posts buffers of `pool`, all with that id, until the queue is full or the pool is empty.
 * `posted` may be NULL.
 *
 * Memory: each buffer comes to the caller in its completion.
 * Threads: one at a time for `receiver` and for `pool`.
 */
enum mlx5d_status mlx5d_recv_fill(struct mlx5d_receiver *receiver,
                                  uint64_t id,
                                  struct mlx5d_pool *pool,
                                  size_t *posted);

/**
 * Closes it. Receives that are posted stay so while their queue pair lasts. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_receiver_close(struct mlx5d_receiver *receiver);

/**
 * Posts requests with one doorbell. Each has its own completion. Only the last asks for a CQE,
 * unless flags say otherwise. After a failure, the first `*posted` have been sent. `posted` may be
 * NULL if `count` is 1.
 *
 * Memory: the queue takes the buffers and lists of the requests that were posted.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_post(struct mlx5d_qp *qp,
                             const struct mlx5d_request *requests,
                             size_t size,
                             size_t count,
                             size_t *posted);

/**
 * Sends the first `len` bytes of a buffer.
 *
 * Memory: after a success the queue has the buffer.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_send(struct mlx5d_qp *qp, uint64_t id, const struct mlx5d_span *span);

/**
 * Sends a copy of up to `max_inline` bytes.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_send_inline(struct mlx5d_qp *qp,
                                    uint64_t id,
                                    const void *bytes,
                                    size_t len);

/**
 * As `mlx5d_send_inline`, with no completion unless it fails. Its CQ must still be polled.
 * After `MLX5D_FULL`, the poll that makes room gives `MLX5D_OP_ROOM_TO_SEND`.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_inject(struct mlx5d_qp *qp, uint64_t id, const void *bytes, size_t len);

/**
 * Sends each buffer as one Ethernet frame, with one doorbell and one completion for them all. They
 * share multi-packet WQEs where the card has those. `flags` is 0 or `MLX5D_CHECKSUMS`. After a
 * failure the first `*posted` have been sent, and have that completion unless they are none.
 *
 * Memory: the queue takes the buffers that were posted. The poll that gives their completion
 * returns them to their pools.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_send_frames(struct mlx5d_qp *qp,
                                    uint64_t id,
                                    const struct mlx5d_span *spans,
                                    size_t count,
                                    uint32_t flags,
                                    size_t *posted);

/**
 * Keeps up to 63 places, for any number of runs.
 *
 * Memory: the caller closes `*remotes`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_remotes_create(const struct mlx5d_remote *places,
                                       size_t count,
                                       struct mlx5d_remotes **remotes);

/**
 * Changes one place. That does not reach runs that have been posted.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `remotes`.
 */
enum mlx5d_status mlx5d_remotes_set(struct mlx5d_remotes *remotes,
                                    size_t index,
                                    uint64_t address,
                                    uint64_t len,
                                    uint32_t key);

/**
 * Closes it. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_remotes_close(struct mlx5d_remotes *remotes);

/**
 * Posts a send, write or read for each piece of `list`, with one doorbell and one completion for
 * them all. A write or read needs as many `remotes` as there are pieces.
 *
 * Memory: after a success the queue has the list, and the completion gives it back whole.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_run(struct mlx5d_qp *qp,
                            uint64_t id,
                            uint32_t op,
                            struct mlx5d_list *list,
                            const struct mlx5d_remotes *remotes);

/**
 * Makes sure that unsignalled requests will complete.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_flush(struct mlx5d_qp *qp);

/**
 * Posts a request that sends nothing. It completes as `MLX5D_OP_OTHER` after every earlier request, so
 * on RC its success says that the peer's card has them all, even those that were injected.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_nop(struct mlx5d_qp *qp,
                            uint64_t id);

/**
 * Builds a send, write or frame from inline data, and keeps it apart from the queue.
 *
 * Memory: the caller closes `*armed`.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_arm(struct mlx5d_qp *qp,
                            const struct mlx5d_request *request,
                            size_t size,
                            struct mlx5d_armed **armed);

/**
 * Overwrites a part of the order's data. That does not reach what has been fired.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `armed`.
 */
enum mlx5d_status mlx5d_armed_patch(struct mlx5d_armed *armed,
                                    size_t offset,
                                    const void *bytes,
                                    size_t len);

/**
 * Sets the id that the order's completions have from now on.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `armed`.
 */
enum mlx5d_status mlx5d_armed_set_id(struct mlx5d_armed *armed, uint64_t id);

/**
 * Posts a copy of what this queue pair armed, and rings the doorbell.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `qp`.
 */
enum mlx5d_status mlx5d_fire(struct mlx5d_qp *qp, const struct mlx5d_armed *armed);

/**
 * Closes it. What has been fired cannot be called back. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_armed_close(struct mlx5d_armed *armed);

/**
 * Creates a fabric of one of the kinds `MLX5D_FABRIC_*`. Only a stepped one uses `seed`.
 *
 * Memory: the caller closes `*fabric`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_fabric_create(uint32_t kind, uint64_t seed, struct mlx5d_fabric **fabric);

/**
 * Does one small piece of work, such as one packet, and says whether there was any.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_fabric_step(const struct mlx5d_fabric *fabric, bool *worked);

/**
 * Works until nothing is left to do.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_fabric_run(const struct mlx5d_fabric *fabric);

/**
 * Lets time pass, with the work that falls due.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_fabric_advance(const struct mlx5d_fabric *fabric, uint64_t nanos);

/**
 * Makes the `nth` kernel command from now fail with that errno.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_fabric_fail_command(const struct mlx5d_fabric *fabric,
                                            uint64_t nth,
                                            int32_t error_number);

/**
 * For the end of a test. It fails if a rule of the card has been broken, or if any device or queue
 * is still open.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_fabric_check(const struct mlx5d_fabric *fabric);

/**
 * Closes it. Its cards go on. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_fabric_close(struct mlx5d_fabric *fabric);

/**
 * Plugs in a card: `"roce"`, `"ib"`, `"cx4lx"`, `"cx5"`, `"cx6dx"`, `"cx6-ib"` or `"vf"`. The
 * first is on interface `sim0` at 192.0.2.1, the next on `sim1` at 192.0.2.2, and so on.
 *
 * Memory: the caller closes `*card`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_add(const struct mlx5d_fabric *fabric,
                                 const char *profile,
                                 struct mlx5d_card **card);

/**
 * Opens a software card as a device. The library never does this by itself.
 *
 * Memory: the caller closes `*device`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_open(const struct mlx5d_card *card, struct mlx5d_device **device);

/**
 * Injects one of `MLX5D_FAULT_*`. Only `LOSE_PACKETS` and `RECEIVER_NOT_READY` use `times`.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_inject(const struct mlx5d_card *card, uint32_t fault, uint32_t times);

/**
 * Sets what is wrong with the path from one card to another, in that direction. NULL mends it.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_impair(const struct mlx5d_card *card,
                                    const struct mlx5d_card *to,
                                    const struct mlx5d_impairment *impairment);

/**
 * Makes a frame arrive from the wire, without its check sequence.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_inject_frame(const struct mlx5d_card *card,
                                          const void *frame,
                                          size_t len);

/**
 * Starts or stops keeping the frames that the card sends.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_capture(const struct mlx5d_card *card, bool capture);

/**
 * Takes the oldest captured frame, or sets `*len` to 0. One that does not fit is an error, and
 * stays.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `card`.
 */
enum mlx5d_status mlx5d_card_take_frame(struct mlx5d_card *card,
                                        void *frame,
                                        size_t capacity,
                                        size_t *len);

/**
 * Describes up to `capacity` queues of one of the kinds `MLX5D_QUEUES_*`, by ascending number, and
 * sets `*count` to how many there are.
 *
 * Memory: the rings stay the library's.
 * Threads: any.
 */
enum mlx5d_status mlx5d_card_queues(const struct mlx5d_card *card,
                                    uint32_t kind,
                                    struct mlx5d_queue_memory *queues,
                                    size_t size,
                                    size_t capacity,
                                    size_t *count);

/**
 * Closes it. Devices that were opened on it go on. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_card_close(struct mlx5d_card *card);

/**
 * The text of this thread's last failure, which is that of the Rust error. It is empty if there
 * has been none, and never NULL.
 *
 * Memory: the library's, until this thread calls this again or ends.
 * Threads: any.
 */
const char *mlx5d_last_error(void);

/**
 * The kernel's error number in this thread's last failure, or 0 if it had none.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
int32_t mlx5d_last_errno(void);

/**
 * Creates a tag endpoint, with a completion queue of its own. `options` may be NULL.
 *
 * Memory: the caller closes `*tags`.
 * Threads: any.
 */
enum mlx5d_status mlx5d_tags_create(const struct mlx5d_pd *pd,
                                    const struct mlx5d_tag_options *options,
                                    struct mlx5d_tags **tags);

/**
 * Adds a peer to connect by hand, and writes the `MLX5D_PEER_ADDRESS_BYTES` bytes that it needs.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_add_peer(struct mlx5d_tags *tags,
                                      uint64_t *peer,
                                      uint8_t *bytes,
                                      size_t len);

/**
 * Connects a new peer to the address that the other side's `mlx5d_tags_add_peer` wrote.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_connect(struct mlx5d_tags *tags,
                                     uint64_t peer,
                                     const uint8_t *bytes,
                                     size_t len);

/**
 * Adds the peer at the end of a route, and asks for the connection or accepts it, without waiting.
 * It uses the route up.
 *
 * Memory: the caller closes `*link`. The caller still closes the route.
 * Threads: one at a time for `tags` and for `route`.
 */
enum mlx5d_status mlx5d_tags_start(struct mlx5d_tags *tags,
                                   struct mlx5d_route *route,
                                   uint64_t *peer,
                                   struct mlx5d_tag_link **link);

/**
 * Waits for the end of the handshake.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `link` and for `tags`.
 */
enum mlx5d_status mlx5d_tag_link_establish(struct mlx5d_tag_link *link, struct mlx5d_tags *tags);

/**
 * Gives the next `MLX5D_EVENT_*`, without waiting.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `link` and for `tags`.
 */
enum mlx5d_status mlx5d_tag_link_next_event(struct mlx5d_tag_link *link,
                                            struct mlx5d_tags *tags,
                                            uint32_t *event);

/**
 * Gives a descriptor that is readable when the link may have an event.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `link`.
 */
enum mlx5d_status mlx5d_tag_link_fd(struct mlx5d_tag_link *link, int32_t *fd);

/**
 * Closes it. That ends the connection at once, so call `mlx5d_tags_finish` first. NULL is ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_tag_link_close(struct mlx5d_tag_link *tag_link);

/**
 * Disconnects a peer, discards its waiting messages, and forgets it.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_remove_peer(struct mlx5d_tags *tags, uint64_t peer);

/**
 * Sends a range of a buffer or of a region.
 *
 * Memory: after a success the endpoint has the buffer.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_send(struct mlx5d_tags *tags,
                                  uint64_t id,
                                  uint64_t peer,
                                  uint64_t tag,
                                  const struct mlx5d_memory *memory);

/**
 * Sends a copy of a short message, which has no event.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_inject(struct mlx5d_tags *tags,
                                    uint64_t peer,
                                    uint64_t tag,
                                    const void *bytes,
                                    size_t len);

/**
 * Posts a receive for the earliest message whose tag equals `tag` in the bits of `mask`. A `peer`
 * of 0 is any. `receive` may be NULL.
 *
 * Memory: after a success the endpoint has the buffer.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_recv(struct mlx5d_tags *tags,
                                  uint64_t id,
                                  uint64_t peer,
                                  uint64_t tag,
                                  uint64_t mask,
                                  const struct mlx5d_memory *memory,
                                  struct mlx5d_tag_receive *receive);

/**
 * Asks for a receive to end as `MLX5D_CANCELLED`. Its event says whether a message came first.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_cancel(struct mlx5d_tags *tags,
                                    const struct mlx5d_tag_receive *receive);

/**
 * Describes the waiting message that such a receive would take. A `peer` of 0 is any.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_probe(struct mlx5d_tags *tags,
                                   uint64_t peer,
                                   uint64_t tag,
                                   uint64_t mask,
                                   struct mlx5d_envelope *envelope);

/**
 * Takes up to `capacity` events, without waiting.
 *
 * Memory: the caller gets each event's `buffer`.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_poll(struct mlx5d_tags *tags,
                                  struct mlx5d_tag_event *events,
                                  size_t size,
                                  size_t capacity,
                                  size_t *count);

/**
 * Sleeps until there is an event.
 *
 * Memory: the caller gets the event's `buffer`.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_wait(struct mlx5d_tags *tags,
                                  int64_t timeout_ns,
                                  struct mlx5d_tag_event *event,
                                  size_t size);

/**
 * Fails unless the event is of a send or receive that succeeded, so that `mlx5d_last_error` says
 * why.
 *
 * Memory: nothing changes hands.
 * Threads: any.
 */
enum mlx5d_status mlx5d_tag_event_check(const struct mlx5d_tag_event *event);

/**
 * Clears the descriptor, and has it become readable when there is something to poll, or when it is
 * time to look for dead peers, which this call does. Arm, then poll until empty, then sleep. Any other
 * call may make an event without a wake-up, so poll after those too. It fails once the endpoint has.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_arm(struct mlx5d_tags *tags);

/**
 * Gives the descriptor to sleep on after `mlx5d_tags_arm`.
 *
 * Memory: the descriptor stays the library's.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_fd(struct mlx5d_tags *tags, int32_t *fd);

/**
 * Fails if the endpoint or its device has. A loop that only polls calls this now and then.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_check(struct mlx5d_tags *tags);

/**
 * Disconnects every peer once all that was sent has arrived, and fails if some has not.
 *
 * Memory: nothing changes hands.
 * Threads: one at a time for `tags`.
 */
enum mlx5d_status mlx5d_tags_finish(struct mlx5d_tags *tags, int64_t timeout_ns);

/**
 * Closes it. Messages that have not arrived are lost, so call `mlx5d_tags_finish` first. NULL is
 * ignored.
 *
 * Memory: the library takes the handle back.
 * Threads: any, once no other call is using the handle.
 */
enum mlx5d_status mlx5d_tags_close(struct mlx5d_tags *tags);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* MLX5_DIRECT_H */
