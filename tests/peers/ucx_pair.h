// Two UCP workers in one process, one on each of the guest's cards, connected to each other.
#pragma once

#include <ucp/api/ucp.h>

#include "check.h"

#define UCX(call)                                                       \
    do {                                                                \
        ucs_status_t outcome = (call);                                  \
        CHECK(outcome == UCS_OK, "%s: %s", #call, ucs_status_string(outcome)); \
    } while (0)

static struct side {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_ep_h endpoint;
} sender, receiver;

static inline void progress_both(void) {
    ucp_worker_progress(sender.worker);
    ucp_worker_progress(receiver.worker);
}

// Waits for a request that has no callback, and frees it.
static inline void finish(ucs_status_ptr_t request, const char *what) {
    ucs_status_t status = UCS_PTR_STATUS(request);
    if (UCS_PTR_IS_PTR(request)) {
        time_t start = time(NULL);
        while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS) {
            progress_both();
            CHECK(time(NULL) - start < PATIENCE_SECONDS, "%s hangs", what);
        }
        ucp_request_free(request);
    }
    CHECK(status == UCS_OK, "%s: %s", what, ucs_status_string(status));
}

static inline void flush(struct side *side) {
    finish(ucp_ep_flush_nbx(side->endpoint, &(ucp_request_param_t){0}), "a flush");
}

static inline void open_side(struct side *side, const char *port, uint64_t features) {
    ucp_config_t *config;
    UCX(ucp_config_read(NULL, NULL, &config));
    UCX(ucp_config_modify(config, "NET_DEVICES", port));
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = features};
    UCX(ucp_init(&params, config, &side->context));
    ucp_config_release(config);
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    UCX(ucp_worker_create(side->context, &worker, &side->worker));
}

static inline void connect_side(struct side *side, struct side *peer) {
    ucp_address_t *address;
    size_t len;
    UCX(ucp_worker_get_address(peer->worker, &address, &len));
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    UCX(ucp_ep_create(side->worker, &params, &side->endpoint));
    ucp_worker_release_address(peer->worker, address);
}

// Returns once the transports that UCX chose carry the traffic, instead of its set-up transport.
static inline void connect_pair(uint64_t features) {
    open_side(&sender, "mlx5_0:1", features);
    open_side(&receiver, "mlx5_1:1", features);
    connect_side(&sender, &receiver);
    connect_side(&receiver, &sender);
    flush(&sender);
    flush(&receiver);
}
