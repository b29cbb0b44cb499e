// Lets UCX's own mlx5 data path judge the software card: ucx_check CHECK...
//
// The variables of UCX choose the transport. The program prints the lanes that UCX took, and then
// runs `sizes`, `order`, `cancel`, `memory` or `flood`.
//: cc -lucp -lucs

#include <string.h>

#include "ucx_pair.h"

enum { LONGEST = 300000, GUARD = 0xee };
static const ucp_tag_t EXACT = ~(ucp_tag_t)0;

// Both sides of each of UCX's thresholds: in the CQE, inline, copied, one packet, and rendezvous.
static const size_t SIZES[] = {0,   1,    8,    16,   17,   32,   33,    48,    64,     65,
                               200, 1000, 2000, 4080, 4081, 9000, 30000, 70000, LONGEST};

static unsigned char source[LONGEST], sink[LONGEST + 1];

struct receive {
    void *request;
    int done;
    ucs_status_t status;
    ucp_tag_recv_info_t info;
};

static void on_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *user) {
    struct receive *receive = user;
    *receive = (struct receive){.done = 1, .status = status};
    if (status == UCS_OK)
        receive->info = *info;
    ucp_request_free(request);
}

static void post(struct receive *receive, void *buffer, size_t room, ucp_tag_t tag, ucp_tag_t mask) {
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = on_receive,
        .user_data = receive,
    };
    receive->done = 0;
    receive->request = ucp_tag_recv_nbx(receiver.worker, buffer, room, tag, mask, &params);
    CHECK(UCS_PTR_IS_PTR(receive->request), "a receive was refused");
}

static void await(struct receive *receive) {
    for (time_t start = time(NULL); !receive->done; progress_both())
        CHECK(time(NULL) - start < PATIENCE_SECONDS, "a receive hangs");
}

static void await_message(struct receive *receive, const unsigned char *buffer, size_t len, ucp_tag_t tag,
                          unsigned seed) {
    await(receive);
    UCX(receive->status);
    CHECK(receive->info.length == len && receive->info.sender_tag == tag, "%zu bytes with tag %#lx, not %zu with %#lx",
          receive->info.length, receive->info.sender_tag, len, tag);
    CHECK(is_filled(buffer, len, seed), "wrong bytes in a message of %zu", len);
}

static ucs_status_ptr_t start_send(const void *buffer, size_t len, ucp_tag_t tag) {
    return ucp_tag_send_nbx(sender.endpoint, buffer, len, tag, &(ucp_request_param_t){0});
}

static void settle(void) {
    for (int i = 0; i < 20; i++)
        progress_both();
}

// Each size, expected and unexpected, with a plain and with a synchronous send.
static void sizes(void) {
    for (unsigned turn = 0; turn < 4 * COUNT_OF(SIZES); turn++) {
        int expected = turn & 1, synchronous = turn & 2;
        // UCX cannot survive a message that is longer than its offloaded receive.
        size_t len = SIZES[turn / 4], room = len < 2048 ? 2048 : len;
        struct receive receive;
        fill(source, len, turn);
        memset(sink, GUARD, room + 1);
        if (expected) {
            post(&receive, sink, room, turn, EXACT);
            settle();
        }
        ucs_status_ptr_t send =
            synchronous ? ucp_tag_send_sync_nbx(sender.endpoint, source, len, turn, &(ucp_request_param_t){0})
                        : start_send(source, len, turn);
        if (!expected) {
            settle();
            post(&receive, sink, room, turn, EXACT);
        }
        await_message(&receive, sink, len, turn, turn);
        finish(send, "a send");
        CHECK(sink[len] == GUARD, "a message of %zu bytes wrote past its end", len);
    }
}

// Sends, receives and progress calls interleave at random. Each receive must get the oldest message
// that it matches, as in MPI.
static void order_once(unsigned round) {
    enum { MESSAGES = 24, ROOM = 20000, TAG_BASE = 0x100, TAG_BITS = 3 };
    static const size_t LENS[] = {8, 40, 300, 3000, 6000, ROOM};
    static unsigned char sent[MESSAGES][ROOM], received[MESSAGES][ROOM];
    struct receive receives[MESSAGES];
    ucs_status_ptr_t sends[MESSAGES];
    ucp_tag_t tags[MESSAGES], wanted[MESSAGES];
    size_t lens[MESSAGES];
    ucp_tag_t mask = round % 3 == 2 ? ~(ucp_tag_t)TAG_BITS : EXACT;

    for (int i = 0; i < MESSAGES; i++) {
        tags[i] = wanted[i] = TAG_BASE + rand() % 3;
        int other = rand() % (i + 1);
        wanted[i] = wanted[other];
        wanted[other] = tags[i];
        lens[i] = LENS[rand() % COUNT_OF(LENS)];
        fill(sent[i], lens[i], round * MESSAGES + i);
    }
    for (int started = 0, posted = 0; started < MESSAGES || posted < MESSAGES;) {
        int choice = rand() % 5;
        if (choice < 2 && started < MESSAGES) {
            sends[started] = start_send(sent[started], lens[started], tags[started]);
            started++;
        } else if (choice < 4 && posted < MESSAGES) {
            post(&receives[posted], received[posted], ROOM, wanted[posted] & mask, mask);
            posted++;
        } else {
            progress_both();
        }
    }
    int taken[MESSAGES] = {0};
    for (int i = 0; i < MESSAGES; i++) {
        int oldest = 0;
        while (taken[oldest] || ((tags[oldest] ^ wanted[i]) & mask))
            oldest++;
        taken[oldest] = 1;
        await_message(&receives[i], received[i], lens[oldest], tags[oldest], round * MESSAGES + oldest);
    }
    for (int i = 0; i < MESSAGES; i++)
        finish(sends[i], "a send");
}

static void order(void) {
    for (unsigned round = 0; round < 6; round++)
        order_once(round);
}

// A cancelled receive takes no message. The cancel never races one, since UCX aborts if it loses.
static void cancel(void) {
    enum { TAG = 77, ROOM = 8192, LEN = 300 };
    for (unsigned turn = 0; turn < 4; turn++) {
        struct receive receive;
        post(&receive, sink + ROOM, ROOM, TAG, EXACT);
        settle();
        ucp_request_cancel(receiver.worker, receive.request);
        await(&receive);
        CHECK(receive.status == UCS_ERR_CANCELED, "%s", ucs_status_string(receive.status));
        fill(source, LEN, turn);
        post(&receive, sink, ROOM, TAG, EXACT);
        finish(start_send(source, LEN, TAG), "a send");
        await_message(&receive, sink, LEN, TAG, turn);
    }
}

// Writes, reads and 64-bit atomics.
static void memory(void) {
    static _Alignas(8) unsigned char target[LONGEST];
    ucp_mem_map_params_t map = {
        .field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH,
        .address = target,
        .length = sizeof target,
    };
    ucp_mem_h region;
    ucp_rkey_h key;
    void *packed;
    size_t packed_len;
    UCX(ucp_mem_map(receiver.context, &map, &region));
    UCX(ucp_rkey_pack(receiver.context, region, &packed, &packed_len));
    UCX(ucp_ep_rkey_unpack(sender.endpoint, packed, &key));

    ucp_request_param_t plain = {0};
    for (unsigned i = 1; i < COUNT_OF(SIZES); i++) {
        size_t len = SIZES[i];
        fill(source, len, i);
        finish(ucp_put_nbx(sender.endpoint, source, len, (uintptr_t)target, key, &plain), "a write");
        flush(&sender);
        CHECK(is_filled(target, len, i), "a write of %zu bytes", len);
        fill(target, len, ~i);
        finish(ucp_get_nbx(sender.endpoint, source, len, (uintptr_t)target, key, &plain), "a read");
        CHECK(is_filled(source, len, ~i), "a read of %zu bytes", len);
    }

    // Each turns 40 into 42. A comparison takes its new value from the reply buffer.
    static const struct {
        ucp_atomic_op_t operation;
        uint64_t operand;
    } ATOMICS[] = {{UCP_ATOMIC_OP_ADD, 2}, {UCP_ATOMIC_OP_SWAP, 42}, {UCP_ATOMIC_OP_CSWAP, 40}};
    for (unsigned i = 0; i < COUNT_OF(ATOMICS); i++) {
        uint64_t word = 40, reply = 42;
        memcpy(target, &word, sizeof word);
        ucp_request_param_t params = {
            .op_attr_mask = UCP_OP_ATTR_FIELD_DATATYPE | UCP_OP_ATTR_FIELD_REPLY_BUFFER,
            .datatype = ucp_dt_make_contig(sizeof word),
            .reply_buffer = &reply,
        };
        finish(ucp_atomic_op_nbx(sender.endpoint, ATOMICS[i].operation, &ATOMICS[i].operand, 1, (uintptr_t)target,
                                 key, &params),
               "an atomic");
        memcpy(&word, target, sizeof word);
        CHECK(reply == 40 && word == 42, "atomic %u saw %lu and left %lu", i, reply, word);
    }
    ucp_rkey_destroy(key);
    ucp_rkey_buffer_release(packed);
    UCX(ucp_mem_unmap(receiver.context, region));
}

// UCX reports its count after every 16,384 unexpected messages, with a sync for which it asks no
// completion. With a tag list of one entry, this many of them lap its command queue.
static void flood(void) {
    enum { MESSAGES = 18 * 16384, TAG = 99, LEN = 4 };
    for (unsigned i = 0; i < MESSAGES; i++) {
        struct receive receive;
        ucp_tag_recv_info_t info;
        fill(source, LEN, i);
        finish(start_send(source, LEN, TAG), "a send");
        for (time_t start = time(NULL); !ucp_tag_probe_nb(receiver.worker, TAG, EXACT, 0, &info); progress_both())
            CHECK(time(NULL) - start < PATIENCE_SECONDS, "message %u never came", i);
        post(&receive, sink, LEN, TAG, EXACT);
        await_message(&receive, sink, LEN, TAG, i);
    }
}

int main(int count, char **arguments) {
    static const struct {
        const char *name;
        void (*run)(void);
    } CHECKS[] = {{"sizes", sizes}, {"order", order}, {"cancel", cancel}, {"memory", memory}, {"flood", flood}};

    setvbuf(stdout, NULL, _IOLBF, 0);
    srand(1);
    connect_pair(UCP_FEATURE_TAG | UCP_FEATURE_RMA | UCP_FEATURE_AMO64);
    ucp_ep_print_info(sender.endpoint, stdout);
    for (int i = 1; i < count; i++) {
        unsigned known = 0;
        while (known < COUNT_OF(CHECKS) && strcmp(CHECKS[known].name, arguments[i]))
            known++;
        CHECK(known < COUNT_OF(CHECKS), "no check is called %s", arguments[i]);
        CHECKS[known].run();
        printf("ok %s\n", arguments[i]);
    }
    struct side *sides[] = {&sender, &receiver};
    for (int i = 0; i < 2; i++)
        finish(ucp_ep_close_nbx(sides[i]->endpoint, &(ucp_request_param_t){0}), "closing");
    for (int i = 0; i < 2; i++) {
        ucp_worker_destroy(sides[i]->worker);
        ucp_cleanup(sides[i]->context);
    }
    return 0;
}
