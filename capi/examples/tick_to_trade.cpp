// Reads prices from a multicast feed, and answers each low one with an order that was armed
// beforehand. The exchange is the software card's wire, so this is also how to test an engine.
#include <mlx5_direct.h>

#include <array>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace {

void check(mlx5d_status status)
{
	if (status != MLX5D_OK)
		throw std::runtime_error(mlx5d_last_error());
}

// Handles close in any order, so each can simply be a unique_ptr.
template <typename T> using Handle = std::unique_ptr<T, mlx5d_status (*)(T *)>;

template <typename T, typename Create, typename... Arguments>
Handle<T> make(mlx5d_status (*close)(T *), Create create, Arguments... arguments)
{
	T *handle;
	check(create(arguments..., &handle));
	return { handle, close };
}

using Price = uint32_t;
using Address = std::array<uint8_t, 4>;
using Mac = std::array<uint8_t, 6>;

constexpr Price limit = 100;
constexpr size_t ip_start = 14, udp_start = 34, payload_start = 42;
using Frame = std::array<uint8_t, 64>;

// A UDP datagram to port 5000 that begins with a price.
Frame datagram(Mac mac, Address from, Address to, Price price)
{
	Frame frame{};
	auto put = [&](size_t at, size_t word) {
		frame[at] = uint8_t(word >> 8);
		frame[at + 1] = uint8_t(word);
	};
	std::memcpy(&frame[0], mac.data(), mac.size());
	frame[6] = 0x02; // a local source address
	put(12, 0x0800); // IPv4
	put(ip_start, 0x4500);
	put(ip_start + 2, frame.size() - ip_start);
	put(ip_start + 8, 64 << 8 | 17); // the time to live, and UDP
	std::memcpy(&frame[ip_start + 12], from.data(), from.size());
	std::memcpy(&frame[ip_start + 16], to.data(), to.size());
	size_t sum = 0;
	for (size_t at = ip_start; at < udp_start; at += 2)
		sum += frame[at] << 8 | frame[at + 1];
	put(ip_start + 10, ~(sum % 0xffff));
	put(udp_start, 5000);
	put(udp_start + 2, 5000);
	put(udp_start + 4, frame.size() - udp_start);
	std::memcpy(&frame[payload_start], &price, sizeof price);
	return frame;
}

constexpr Address us{ 192, 0, 2, 1 }, exchange{ 192, 0, 2, 200 }, group{ 239, 1, 1, 1 };

class Engine {
public:
	Engine(const mlx5d_device *device, const char *interface_name)
		: clock(make(mlx5d_clock_close, mlx5d_clock_open, device)),
		  feed(make(mlx5d_feed_close, mlx5d_feed_create, nullptr)),
		  cq(make(mlx5d_cq_close, mlx5d_cq_create, device, 256))
	{
		uint32_t line;
		check(mlx5d_feed_add_line(feed.get(), device, interface_name, &line));
		check(mlx5d_feed_subscribe(feed.get(), line, "239.1.1.1:5000", nullptr, 0, nullptr));

		auto pd = make(mlx5d_pd_close, mlx5d_pd_create, device);
		mlx5d_qp_options options{};
		options.size = sizeof options;
		options.transport = MLX5D_QP_RAW_PACKET;
		options.max_inline = sizeof(Frame);
		mlx5d_qp *created;
		check(mlx5d_qp_create(pd.get(), &options, cq.get(), cq.get(), &created, nullptr));
		qp.reset(created);
		check(mlx5d_qp_activate(qp.get()));

		Frame frame = datagram({ 0x02, 0, 0, 0, 0, 200 }, us, exchange, 0);
		mlx5d_request request{};
		request.op = MLX5D_OP_FRAME;
		request.flags = MLX5D_CHECKSUMS;
		request.memory.bytes = frame.data();
		request.memory.len = frame.size();
		order = make(mlx5d_armed_close, mlx5d_arm, qp.get(), &request, sizeof request);
	}

	// One turn of the hot loop.
	void poll()
	{
		size_t count;
		auto on_packet = [](void *engine, const mlx5d_packet *packet) noexcept {
			static_cast<Engine *>(engine)->on_tick(*packet);
		};
		check(mlx5d_feed_poll(feed.get(), 32, on_packet, this, &count));
		check(failure);

		mlx5d_completion done[16];
		check(mlx5d_cq_poll(cq.get(), done, sizeof *done, std::size(done), &count));
		for (size_t at = 0; at < count; at++) {
			uint64_t arrived, left;
			check(mlx5d_completion_check(&done[at]));
			check(mlx5d_clock_time(clock.get(), done[at].id, &arrived));
			check(mlx5d_clock_time(clock.get(), done[at].timestamp, &left));
			latencies.push_back(int64_t(left - arrived));
		}
	}

	std::vector<int64_t> latencies;

private:
	// No exception may pass through the library, so a failure waits for the poll to return.
	void on_tick(const mlx5d_packet &packet) noexcept
	{
		Price price;
		if (failure || packet.len < sizeof price)
			return;
		std::memcpy(&price, packet.payload, sizeof price);
		if (price >= limit)
			return;
		// The order's id is the tick's stamp, so its completion has both times.
		if (!(failure = mlx5d_armed_patch(order.get(), payload_start, &price, sizeof price)) &&
		    !(failure = mlx5d_armed_set_id(order.get(), packet.timestamp)))
			failure = mlx5d_fire(qp.get(), order.get());
	}

	Handle<mlx5d_clock> clock;
	Handle<mlx5d_feed> feed;
	Handle<mlx5d_cq> cq;
	Handle<mlx5d_qp> qp{ nullptr, mlx5d_qp_close };
	Handle<mlx5d_armed> order{ nullptr, mlx5d_armed_close };
	mlx5d_status failure = MLX5D_OK;
};

void trade(const mlx5d_fabric *fabric)
{
	auto card = make(mlx5d_card_close, mlx5d_card_add, fabric, "cx6dx");
	Engine engine(make(mlx5d_device_close, mlx5d_card_open, card.get()).get(), "sim0");
	check(mlx5d_card_capture(card.get(), true));

	for (Price price : { 105, 99, 100, 42 }) {
		Frame tick = datagram({ 0x01, 0x00, 0x5e, 1, 1, 1 }, exchange, group, price);
		check(mlx5d_card_inject_frame(card.get(), tick.data(), tick.size()));
		for (int turn = 0; turn < 2; turn++) {
			check(mlx5d_fabric_run(fabric));
			engine.poll();
		}
	}

	std::vector<Price> ordered;
	for (;;) {
		Frame frame;
		size_t len;
		check(mlx5d_card_take_frame(card.get(), frame.data(), frame.size(), &len));
		if (!len)
			break;
		std::memcpy(&ordered.emplace_back(), &frame[payload_start], sizeof(Price));
	}
	if (ordered != std::vector<Price>{ 99, 42 } || engine.latencies.size() != ordered.size())
		throw std::runtime_error("the wrong orders went out");
	for (int64_t latency : engine.latencies) {
		if (latency <= 0)
			throw std::runtime_error("an order left before its tick came");
		std::printf("an order left %lld simulated ns after its tick\n", static_cast<long long>(latency));
	}
}

} // namespace

int main()
try {
	auto fabric = make(mlx5d_fabric_close, mlx5d_fabric_create, MLX5D_FABRIC_STEPPED, 7);
	trade(fabric.get());
	check(mlx5d_fabric_check(fabric.get()));
} catch (const std::exception &error) {
	std::fprintf(stderr, "%s\n", error.what());
	return 1;
}
