/* libmlx5's side of loops/orders.rs. It makes the same checks of a tick as a feed does. */
#include "program.h"
#include <net/ethernet.h>
#include <netinet/ip.h>
#include <netinet/udp.h>

/* As in orders.rs. */
enum { ORDER = 128, GROUPS = 200, PORT = 30001 };
#define FIRST_GROUP 0xe9fc0001

static char order[ORDER] __attribute__((aligned(64)));

/* orders.rs sets it. */
void (*stop_meter)(void);

/* By flow tag. */
static struct subscription {
	uint32_t group;
	uint16_t port;
	uint64_t tag;
} subscriptions[GROUPS];

__attribute__((constructor)) static void subscribe(void)
{
	for (uint32_t i = 0; i < GROUPS; i++)
		subscriptions[i] = (struct subscription){ htobe32(FIRST_GROUP + i), htobe16(PORT), i };
}

INLINE void fire(uint64_t price)
{
	struct ibv_qp_ex *q = P.connection[1].qpx;
	memcpy(order + ORDER - sizeof price, &price, sizeof price);
	ibv_wr_start(q);
	q->wr_id = 0, q->wr_flags = IBV_SEND_SIGNALED | IBV_SEND_IP_CSUM;
	ibv_wr_send(q);
	ibv_wr_set_inline_data(q, order, ORDER);
	CHECK(!ibv_wr_complete(q));
}

INLINE void on_tick(struct ibv_cq_ex *cq, _Bool stops)
{
	CHECK(cq->status == IBV_WC_SUCCESS && ibv_wc_read_wc_flags(cq) & IBV_WC_IP_CSUM_OK);
	char *frame = buffer_of(cq->wr_id);
	uint32_t len = ibv_wc_read_byte_len(cq), flow_tag = ibv_wc_read_flow_tag(cq);
	struct iphdr *ip = (void *)(frame + ETH_HLEN);
	struct udphdr *udp = (void *)(ip + 1);
	CHECK(len >= ETH_HLEN + sizeof *ip + sizeof *udp);
	CHECK(((struct ether_header *)frame)->ether_type == htobe16(ETHERTYPE_IP));
	CHECK(ip->version == 4 && ip->ihl == 5 && ip->protocol == IPPROTO_UDP);
	CHECK(!(ip->frag_off & htobe16(IP_MF | IP_OFFMASK)));
	uint32_t udp_len = be16toh(udp->len);
	CHECK(udp_len >= sizeof *udp + sizeof(uint64_t) && udp_len <= len - ETH_HLEN - sizeof *ip);
	CHECK(flow_tag < GROUPS);
	struct subscription *subscription = &subscriptions[flow_tag];
	CHECK(subscription->group == ip->daddr && subscription->port == udp->dest);
	fire(first_word((char *)(udp + 1)) + subscription->tag);
	if (stops)
		stop_meter();
	P.sum = ibv_wc_read_completion_ts(cq);
}

INLINE void answer(_Bool stops)
{
	struct ibv_cq_ex *cq = P.connection[0].receive_cq;
	if (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){}))
		return;
	uint64_t wr_id = cq->wr_id;
	on_tick(cq, stops);
	ibv_end_poll(cq);
	post_receive(P.connection[0].qp, buffer_of(wr_id), wr_id);
}

TURN(order_fire, fire(++P.next))
TURN(tick_to_order, answer(1))
TURN(tick_and_repost, answer(0))

void retire_order(void)
{
	struct ibv_cq_ex *cq = P.connection[1].send_cq;
	DRAIN(cq, CHECK(cq->status == IBV_WC_SUCCESS));
}
