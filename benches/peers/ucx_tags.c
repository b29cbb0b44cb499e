// What both ends of UCP pay for a tagged message, in batches of 16: ucx_tags software|card
//: cc -lucp -lucs

#define _GNU_SOURCE
#include <string.h>

#include "../../tests/peers/ucx_pair.h"
#include "meter.h"

enum { BATCH = 16, WARM_ROUNDS = 12, ROUNDS = 4, LONGEST = 65536, LEAST_ROOM = 4096 };

static _Alignas(4096) unsigned char source[LONGEST], sinks[BATCH * LONGEST];
static size_t len, room;
static ucp_tag_t first_tag;
static unsigned finished;

static void on_receive(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *) {
    CHECK(status == UCS_OK && info->length == len, "a receive");
    finished++;
    ucp_request_free(request);
}

static void on_send(void *request, ucs_status_t status, void *) {
    CHECK(status == UCS_OK, "a send");
    finished++;
    ucp_request_free(request);
}

// A call that returns no request has finished already.
static inline void note(ucs_status_ptr_t request) {
    CHECK(!UCS_PTR_IS_ERR(request), "UCX refused");
    finished += !request;
}

// The parameters are set field by field, as UCX intends: clearing them would be charged to it.
MEASURED void post_receives(void) {
    for (unsigned i = 0; i < BATCH; i++) {
        ucp_tag_recv_info_t info;
        ucp_request_param_t params;
        params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_RECV_INFO;
        params.cb.recv = on_receive;
        params.recv_info.tag_info = &info;
        note(ucp_tag_recv_nbx(receiver.worker, sinks + i * room, room, first_tag + i, ~(ucp_tag_t)0, &params));
    }
}

MEASURED void post_sends(void) {
    for (unsigned i = 0; i < BATCH; i++) {
        ucp_request_param_t params;
        params.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK;
        params.cb.send = on_send;
        note(ucp_tag_send_nbx(sender.endpoint, source, len, first_tag + i, &params));
    }
}

MEASURED void progress_sender(void) { found = ucp_worker_progress(sender.worker); }
MEASURED void progress_receiver(void) { found = ucp_worker_progress(receiver.worker); }

// The card has done all its work by the time that a doorbell returns, so nothing comes later.
static void step(void (*post)(void), long *cost) {
    *cost += instructions(post);
    while (drain(progress_receiver, cost) + drain(progress_sender, cost)) {
    }
}

static void row(const char *matcher, const char *name, size_t message_len, bool expected) {
    long cost = 0;
    len = message_len, room = len < LEAST_ROOM ? LEAST_ROOM : len;
    for (int round = 0; round < WARM_ROUNDS + ROUNDS; round++) {
        metering = round >= WARM_ROUNDS;
        first_tag += BATCH, finished = 0;
        fill(source, len, round);
        step(expected ? post_receives : post_sends, &cost);
        step(expected ? post_sends : post_receives, &cost);
        for (time_t start = time(NULL); finished < 2 * BATCH; step(nothing, &cost))
            CHECK(time(NULL) - start < PATIENCE_SECONDS, "%s hangs", name);
        for (unsigned i = 0; i < BATCH; i++)
            CHECK(!memcmp(sinks + i * room, source, len), "%s: wrong bytes", name);
    }
    metering = false;
    char title[64];
    snprintf(title, sizeof title, "tags_%s_%s", matcher, name);
    report(title, cost, BATCH * ROUNDS);
}

int main(int count, char **arguments) {
    CHECK(count == 2, "usage: ucx_tags software|card");
    const char *matcher = arguments[1];
    bool on_card = !strcmp(matcher, "card");
    if (on_card) {
        setenv("UCX_RC_TM_ENABLE", "y", 1);
        setenv("UCX_TM_THRESH", "0", 1);
    }
    start_meter();
    connect_pair(UCP_FEATURE_TAG);

    char *lanes;
    size_t lanes_len;
    FILE *text = open_memstream(&lanes, &lanes_len);
    ucp_ep_print_info(sender.endpoint, text);
    fclose(text);
    CHECK(strstr(lanes, "rc_mlx5") && !strstr(lanes, "tag_offload") == !on_card, "UCX chose\n%s", lanes);
    printf("version UCX %s\n", ucp_get_version_string());

    row(matcher, "eager_8", 8, true);
    row(matcher, "eager_1k", 1024, true);
    row(matcher, "unexpected_8", 8, false);
    row(matcher, "rendezvous_64k", LONGEST, true);
    // UCX's exit handlers would complain of all that is still open.
    _exit(0);
}
