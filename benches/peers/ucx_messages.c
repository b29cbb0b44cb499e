// What UCX's lowest layer, UCT, pays over rc_mlx5 for a message, in batches of 32.
//: cc -luct -lucs

#define _GNU_SOURCE
#include <string.h>
#include <uct/api/uct.h>

#include "meter.h"

#define UCX(call) CHECK((call) == UCS_OK, "UCX refused")

enum { BATCH = 32, WARM_ROUNDS = 8, ROUNDS = 8, MESSAGES = BATCH * ROUNDS, BLOCK = 4096 };
enum handler { CONSUME = 1, ECHO };

static struct side {
    uct_md_h domain;
    uct_worker_h worker;
    uct_iface_h interface;
    uct_ep_h endpoint;
    uct_mem_h region;
    unsigned char *memory;
    _Alignas(8) char device_address[256], endpoint_address[256];
} client, server;

static uct_rkey_bundle_t remote_key;
static uint64_t payload[8], checksum, consumed;
static unsigned message_len, handler;

// Each handler reads the length and the first word, as the loops of `versus` do.
static ucs_status_t consume(void *, void *data, size_t len, unsigned) {
    checksum += len + *(uint64_t *)data;
    consumed++;
    return UCS_OK;
}

static ucs_status_t echo(void *, void *data, size_t len, unsigned) {
    uint64_t *words = data;
    checksum += len + words[0];
    UCX(uct_ep_am_short(server.endpoint, CONSUME, words[0], words + 1, len - sizeof *words));
    return UCS_OK;
}

MEASURED void progress_client(void) { found = uct_worker_progress(client.worker); }
MEASURED void progress_server(void) { found = uct_worker_progress(server.worker); }

MEASURED void send_batch(void) {
    for (uint64_t i = 0; i < BATCH; i++)
        UCX(uct_ep_am_short(client.endpoint, handler, i, payload, message_len - sizeof i));
}

MEASURED void write_batch(void) {
    for (unsigned i = 0; i < BATCH; i++) {
        uct_iov_t block = {.buffer = client.memory + i * BLOCK, .length = BLOCK, .memh = client.region, .count = 1};
        uintptr_t target = (uintptr_t)server.memory + i * BLOCK;
        CHECK(uct_ep_put_zcopy(client.endpoint, &block, 1, target, remote_key.rkey, NULL) == UCS_INPROGRESS, "a write");
    }
}

struct cost {
    long client, server;
};

static struct cost run(void (*post)(void)) {
    struct cost cost = {0};
    for (int round = 0; round < WARM_ROUNDS + ROUNDS; round++) {
        metering = round >= WARM_ROUNDS;
        cost.client += instructions(post);
        while (drain(progress_server, &cost.server) + drain(progress_client, &cost.client)) {
        }
    }
    metering = false;
    return cost;
}

static struct cost run_messages(enum handler at_server, unsigned len) {
    handler = at_server, message_len = len, consumed = 0;
    struct cost cost = run(send_batch);
    CHECK(consumed == BATCH * (WARM_ROUNDS + ROUNDS), "%lu messages came", consumed);
    return cost;
}

static uct_component_h infiniband(void) {
    uct_component_h *components;
    unsigned count;
    UCX(uct_query_components(&components, &count));
    for (unsigned i = 0;; i++) {
        CHECK(i < count, "UCX has no component for InfiniBand");
        uct_component_attr_t component = {.field_mask = UCT_COMPONENT_ATTR_FIELD_NAME};
        UCX(uct_component_query(components[i], &component));
        if (!strcmp(component.name, "ib"))
            return components[i];
    }
}

static void open_side(struct side *side, const char *device, const char *port) {
    uct_md_config_t *domain_config;
    uct_iface_config_t *interface_config;
    ucs_async_context_t *async;
    UCX(uct_md_config_read(infiniband(), NULL, NULL, &domain_config));
    UCX(uct_md_open(infiniband(), device, domain_config, &side->domain));
    UCX(ucs_async_context_create(UCS_ASYNC_MODE_THREAD_SPINLOCK, &async));
    UCX(uct_worker_create(async, UCS_THREAD_MODE_SINGLE, &side->worker));
    UCX(uct_md_iface_config_read(side->domain, "rc_mlx5", NULL, NULL, &interface_config));
    uct_iface_params_t interface = {
        .field_mask = UCT_IFACE_PARAM_FIELD_OPEN_MODE | UCT_IFACE_PARAM_FIELD_DEVICE | UCT_IFACE_PARAM_FIELD_RX_HEADROOM,
        .open_mode = UCT_IFACE_OPEN_MODE_DEVICE,
        .mode.device = {.tl_name = "rc_mlx5", .dev_name = port},
    };
    UCX(uct_iface_open(side->domain, side->worker, &interface, interface_config, &side->interface));
    uct_iface_progress_enable(side->interface, UCT_PROGRESS_SEND | UCT_PROGRESS_RECV);
    UCX(uct_iface_set_am_handler(side->interface, CONSUME, consume, NULL, 0));
    UCX(uct_iface_set_am_handler(side->interface, ECHO, echo, NULL, 0));
    UCX(uct_ep_create(&(uct_ep_params_t){.field_mask = UCT_EP_PARAM_FIELD_IFACE, .iface = side->interface}, &side->endpoint));
    UCX(uct_iface_get_device_address(side->interface, (void *)side->device_address));
    UCX(uct_ep_get_address(side->endpoint, (void *)side->endpoint_address));
    side->memory = aligned_alloc(BLOCK, BATCH * BLOCK);
    fill(side->memory, BATCH * BLOCK, side == &client);
    UCX(uct_md_mem_reg(side->domain, side->memory, BATCH * BLOCK, UCT_MD_MEM_ACCESS_RMA, &side->region));
}

static void connect_side(struct side *side, struct side *peer) {
    UCX(uct_ep_connect_to_ep(side->endpoint, (void *)peer->device_address, (void *)peer->endpoint_address));
}

int main(void) {
    _Alignas(8) char packed_key[256];
    start_meter();
    open_side(&client, "mlx5_0", "mlx5_0:1");
    open_side(&server, "mlx5_1", "mlx5_1:1");
    connect_side(&client, &server);
    connect_side(&server, &client);
    UCX(uct_md_mkey_pack(server.domain, server.region, packed_key));
    UCX(uct_rkey_unpack(infiniband(), packed_key, &remote_key));
    // A worker takes its progress callbacks up during its first calls.
    for (int i = 0; i < 10; i++)
        progress_client(), progress_server();

    report("echo_16", run_messages(ECHO, 16).server, MESSAGES);
    report("echo_64", run_messages(ECHO, 64).server, MESSAGES);
    struct cost one_way = run_messages(CONSUME, 64);
    report("send_inline_64", one_way.client, MESSAGES);
    report("receive_64", one_way.server, MESSAGES);
    report("write_4k", run(write_batch).client, MESSAGES);
    CHECK(!memcmp(client.memory, server.memory, BATCH * BLOCK), "the writes did not land");
    // UCX's exit handlers would complain of all that is still open.
    _exit(0);
}
