/*
 * Swaps one 16-byte message with a server.
 *
 *     client 192.0.2.1:7471    talks to rdma-core's rdma_server, on a real device
 *     client                   runs its own echo server, on the software card
 */
#include <mlx5_direct.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TRY(call) \
	do { \
		if ((call) != MLX5D_OK) { \
			fprintf(stderr, "%s: %s\n", #call, mlx5d_last_error()); \
			exit(1); \
		} \
	} while (0)

static const char greeting[16] = "from a C client";

struct connection {
	mlx5d_cq *cq;
	mlx5d_qp *qp;
	mlx5d_link *link;
};

/* Both ends do the same with a route: make queues on its device, post a receive, and connect. */
static struct connection open_connection(mlx5d_route *route)
{
	struct connection c;
	mlx5d_pd *pd;
	mlx5d_device *device;
	mlx5d_pool *pool;
	mlx5d_receiver *receiver;
	mlx5d_pool_options buffers = { .size = sizeof buffers, .count = 1, .buffer_size = 4096 };

	TRY(mlx5d_route_pd(route, &pd));
	TRY(mlx5d_pd_device(pd, &device));
	TRY(mlx5d_cq_create(device, 256, &c.cq));
	TRY(mlx5d_qp_create(pd, NULL, c.cq, c.cq, &c.qp, &receiver));
	TRY(mlx5d_pool_create(pd, &buffers, &pool));
	TRY(mlx5d_recv_fill(receiver, 0, pool, NULL));
	TRY(mlx5d_route_start(route, c.qp, NULL, 0, &c.link));
	TRY(mlx5d_link_establish(c.link));

	/* The queue pair keeps alive whatever it needs. */
	TRY(mlx5d_route_close(route));
	TRY(mlx5d_device_close(device));
	TRY(mlx5d_pd_close(pd));
	TRY(mlx5d_pool_close(pool));
	TRY(mlx5d_receiver_close(receiver));
	return c;
}

static void close_connection(struct connection c)
{
	TRY(mlx5d_link_close(c.link));
	TRY(mlx5d_qp_close(c.qp));
	TRY(mlx5d_cq_close(c.cq));
}

static mlx5d_completion next(struct connection c)
{
	mlx5d_completion done;
	TRY(mlx5d_cq_wait(c.cq, MLX5D_FOREVER, &done, sizeof done));
	return done;
}

/* Says whether the reply was the greeting itself. */
static bool client(const mlx5d_pd *pd, const char *address)
{
	mlx5d_route *route;
	bool is_echo = false;

	TRY(mlx5d_resolve(pd, address, &route));
	struct connection c = open_connection(route);
	TRY(mlx5d_send_inline(c.qp, 1, greeting, sizeof greeting));
	for (int pending = 2; pending; pending--) {
		mlx5d_completion done = next(c);
		TRY(mlx5d_completion_check(&done));
		if (done.op == MLX5D_OP_RECEIVE) {
			printf("received %zu bytes\n", done.len);
			is_echo = done.len == sizeof greeting && !memcmp(done.data, greeting, done.len);
		}
		TRY(mlx5d_buffer_close(done.buffer));
	}
	close_connection(c);
	return is_echo;
}

static void *echo_server(void *listener)
{
	mlx5d_route *route;

	TRY(mlx5d_listener_next(listener, MLX5D_FOREVER, &route));
	struct connection c = open_connection(route);
	mlx5d_completion message = next(c);
	TRY(mlx5d_completion_check(&message));
	/* The reply goes back in the buffer that the message came in. */
	TRY(mlx5d_send(c.qp, 1, &(mlx5d_span){ .buffer = message.buffer, .len = message.len }));
	/* The client may hang up before the reply is acknowledged, so this may be a failure. */
	TRY(mlx5d_buffer_close(next(c).buffer));
	close_connection(c);
	return NULL;
}

int main(int argc, char **argv)
{
	if (argc > 1) {
		client(NULL, argv[1]);
		return 0;
	}

	mlx5d_fabric *fabric;
	mlx5d_card *card;
	mlx5d_device *device;
	mlx5d_pd *pd;
	mlx5d_listener *listener;
	pthread_t server;

	TRY(mlx5d_fabric_create(MLX5D_FABRIC_RUNNING, 0, &fabric));
	TRY(mlx5d_card_add(fabric, "roce", &card));
	TRY(mlx5d_card_open(card, &device));
	TRY(mlx5d_pd_create(device, &pd));
	TRY(mlx5d_listen(pd, "192.0.2.1:7471", &listener));
	if (pthread_create(&server, NULL, echo_server, listener))
		return 1;
	bool is_echo = client(pd, "192.0.2.1:7471");
	pthread_join(server, NULL);

	TRY(mlx5d_card_close(card));
	TRY(mlx5d_device_close(device));
	TRY(mlx5d_pd_close(pd));
	TRY(mlx5d_listener_close(listener));
	TRY(mlx5d_fabric_check(fabric));
	TRY(mlx5d_fabric_close(fabric));
	return !is_echo;
}
