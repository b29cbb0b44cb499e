//! Connections by address: made, used, closed and taken apart, by blocking calls and by futures.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use mlx5_direct::cm::{self, Connection, Link, State};
use mlx5_direct::{Completion, CompletionQueue, Error, Op, QueuePair, Request};

use super::messages::Sender;
use super::{CONNECTIONS_PORT, Sessions, options_on};
use crate::memory::{BUFFER_SIZE, SHORTEST_MESSAGE};

type Connect = Pin<Box<dyn Future<Output = Result<Connection, Error>>>>;

pub struct Connecting {
    host: usize,
    pub future: Option<Connect>,
}

/// One end of a connection: whole, or in parts.
pub struct End {
    pub host: usize,
    /// Its own, and its peer's. A port is not used twice in a run.
    addresses: [SocketAddr; 2],
    pub whole: Option<Connection>,
    pub link: Option<Link>,
    pub qp: Option<QueuePair>,
    pub send_cq: Option<CompletionQueue>,
    pub receive_cq: Option<CompletionQueue>,
    /// The numbers of the messages whose sends have not ended.
    pub sends: VecDeque<usize>,
    pub receives: u32,
    /// A close has taken an unknown number of the sends' completions.
    pub close_was_tried: bool,
}

impl End {
    fn sender(&mut self) -> Option<&mut mlx5_direct::Sender> {
        let whole = self.whole.as_mut().map(Connection::sender);
        whole.or(self.qp.as_mut().map(QueuePair::sender))
    }

    fn receiver(&mut self) -> Option<&mut mlx5_direct::Receiver> {
        let whole = self.whole.as_mut().map(Connection::receiver);
        whole.or(self.qp.as_mut().map(QueuePair::receiver))
    }

    fn can_post(&self) -> bool {
        self.whole.is_some() || self.qp.is_some()
    }
}

impl Sessions<'_> {
    pub(super) fn connect(&mut self) -> Option<()> {
        let host = self.dice.roll(0..2);
        let options = options_on(self.hosts[host].pd.as_ref()?, self.hosts[host].is_foreign);
        let address = self.hosts[1 - host].address(CONNECTIONS_PORT);
        self.trace(format_args!("host {host} connects"));
        if self.dice.one_in(2) {
            let future = Box::pin(async move { cm::connect_async(address, &options).await });
            let future = Some(future as Connect);
            self.connecting.push(Connecting { host, future });
            return Some(());
        }
        let prepared = cm::Route::resolve(address, &options).and_then(|it| it.prepare(&options));
        let mut connection = self.tolerate(prepared)?;
        self.tolerate(connection.start())?;
        self.add_end(host, connection);
        Some(())
    }

    fn add_end(&mut self, host: usize, connection: Connection) {
        self.trace(format_args!("end {} is on host {host}", self.ends.len()));
        self.ends.push(End {
            host,
            addresses: [connection.local_addr(), connection.peer_addr()],
            whole: Some(connection),
            link: None,
            qp: None,
            send_cq: None,
            receive_cq: None,
            sends: VecDeque::new(),
            receives: 0,
            close_was_tried: false,
        });
    }

    pub(super) fn far_end(&self, end: usize) -> Option<usize> {
        let [local, peer] = self.ends[end].addresses;
        self.ends
            .iter()
            .position(|far| far.addresses == [peer, local])
    }

    pub(super) fn advance_handshakes(&mut self) {
        (0..2).for_each(|host| _ = self.accept(host));
        for at in 0..self.connecting.len() {
            let Connecting { host, future } = &mut self.connecting[at];
            let Some(result) = future.as_mut().and_then(|it| self.tasks.turn(it.as_mut())) else {
                if self.dice.one_in(12) && future.take().is_some() {
                    self.tally.count("cancelled-connect");
                }
                continue;
            };
            let host = *host;
            *future = None;
            if let Some(connection) = self.tolerate(result) {
                self.tally.count("connected-by-future");
                self.add_end(host, connection);
            }
        }
        for end in 0..self.ends.len() {
            let whole = self.ends[end].whole.as_mut();
            if let Some(connection) = whole.filter(|it| it.state() == State::Connecting) {
                let established = self.tasks.once(connection.establish_async());
                self.tolerate(established.transpose());
            }
        }
    }

    fn accept(&mut self, host: usize) -> Option<()> {
        let listener = self.hosts[host].listener.as_mut()?;
        let accepted = if self.dice.one_in(2) {
            self.tasks.once(listener.accept_async())?
        } else {
            listener.accept_timeout(Duration::ZERO)
        };
        let connection = self.tolerate(accepted)?;
        self.tally.count("accepted");
        self.add_end(host, connection);
        Some(())
    }

    pub(super) fn send(&mut self) -> Option<()> {
        let at = self.dice.find(&self.ends, End::can_post)?;
        let mut buffer = self.hosts[self.ends[at].host].take_buffer()?;
        let len = self.dice.roll(SHORTEST_MESSAGE..BUFFER_SIZE);
        let (number, bytes) = self.messages.compose(Sender::End(at), 0, len);
        buffer.set(&bytes).expect("room");
        let mut request = Request::send(number as u64, buffer);
        if self.dice.one_in(3) {
            request = request.unsignalled();
        }
        if self.ends[at].sender()?.post(request).is_err() {
            self.messages.withdraw();
            return None;
        }
        self.trace(format_args!("end {at} sends message {number}"));
        self.ends[at].sends.push_back(number);
        Some(())
    }

    pub(super) fn post_receive(&mut self) -> Option<()> {
        let at = self.dice.find(&self.ends, End::can_post)?;
        self.post_receive_at(at)
    }

    pub(super) fn post_receive_at(&mut self, at: usize) -> Option<()> {
        let buffer = self.hosts[self.ends[at].host].take_buffer()?;
        self.ends[at].receiver()?.recv(0, buffer).ok()?;
        self.trace(format_args!("end {at} posts a receive"));
        self.ends[at].receives += 1;
        Some(())
    }

    /// Takes a completion or an event in any of the ways that there are.
    pub(super) fn poll_end(&mut self) -> Option<()> {
        let at = self.dice.find(&self.ends, |_| true)?;
        let (end, way) = (&mut self.ends[at], self.dice.roll(0..4));
        let cq = if self.dice.one_in(2) {
            &mut end.send_cq
        } else {
            &mut end.receive_cq
        };
        let taken = match (&mut end.whole, cq, way) {
            (Some(whole), _, 0) => whole.poll().map(Ok),
            (Some(whole), _, 1) => Some(whole.wait_timeout(Duration::ZERO)),
            (Some(whole), _, 2) => whole.check_health().err().map(Err),
            (Some(whole), _, _) => self.tasks.once(whole.wait_async()),
            (None, Some(cq), 0) => Some(cq.wait_timeout(Duration::ZERO)),
            (None, Some(cq), 1 | 2) => self.tasks.once(cq.wait_async()),
            _ => (self.tasks.once(end.link.as_mut()?.wait_event_async()))
                .and_then(|event| event.err().map(Err)),
        };
        if taken.is_none() && way == 3 {
            self.tally.count("cancelled-wait");
        }
        let completion = self.tolerate(taken?)?;
        self.complete(at, &completion);
        Some(())
    }

    pub(super) fn complete(&mut self, at: usize, completion: &Completion) {
        let (op, id, status) = (completion.op(), completion.id(), completion.status());
        self.trace(format_args!(
            "end {at}: {op:?} {id} gives {:?}",
            status.map_err(|it| it.cause)
        ));
        if let Err(failure) = status {
            self.tally.count(format_args!("{:?}", failure.cause));
        }
        let sender = self.far_end(at).map(Sender::End);
        let end = &mut self.ends[at];
        if op == Op::Send {
            while end.close_was_tried && end.sends.front().is_some_and(|&it| it < id as usize) {
                end.sends.pop_front();
            }
            assert_eq!(
                end.sends.pop_front(),
                Some(id as usize),
                "a send of end {at}"
            );
            self.messages.all[id as usize].is_confirmed |= status.is_ok();
            return;
        }
        end.receives = end
            .receives
            .checked_sub(1)
            .expect("a receive that was posted");
        if status.is_ok() {
            let number = self.messages.receive(sender, 0, completion.data());
            let mut earlier =
                (self.messages.all[..number].iter()).filter(|it| Some(it.sender) == sender);
            assert!(
                earlier.all(|it| it.is_received),
                "a gap before message {number}"
            );
            self.tally.count("message-received");
        }
    }

    pub(super) fn close(&mut self) -> Option<()> {
        let at = self.dice.find(&self.ends, |end| end.whole.is_some())?;
        self.trace(format_args!("end {at} closes"));
        let end = &mut self.ends[at];
        end.close_was_tried = true;
        let close = end.whole.as_mut()?.close_async();
        let closed = if self.dice.one_in(2) {
            self.tasks.once(close)
        } else {
            self.tasks.settle(&self.fabric, close)
        };
        self.tally.count(if closed.is_some() {
            "closed"
        } else {
            "cancelled-close"
        });
        self.tolerate(closed?)?;
        for number in self.ends[at].sends.drain(..) {
            self.messages.all[number].is_confirmed = true;
        }
        Some(())
    }

    pub(super) fn take_apart(&mut self) -> Option<()> {
        let at = self.dice.find(&self.ends, |end| end.whole.is_some())?;
        self.trace(format_args!("end {at} is taken apart"));
        self.tally.count("taken-apart");
        let end = &mut self.ends[at];
        let parts = end.whole.take()?.into_parts();
        (end.link, end.qp) = (Some(parts.link), Some(parts.qp));
        (end.send_cq, end.receive_cq) = (parts.send_cq, parts.receive_cq);
        Some(())
    }
}
