//! The commands of rdma_cm, each tried on an id in every state that one side can reach alone.

use std::net::Ipv4Addr;

use nix::poll::{PollFd, PollFlags, poll};

use crate::abi::cm::{self, command, option, port_space};
use crate::abi::qp::qp_type;
use crate::command::{Command, address};
use crate::session::Session;
use crate::subjects::Subjects;

/// The first card's, in the guest and on the embedded fabric.
const OWN_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const PORT: u16 = 7471;
const TIMEOUT_MS: u32 = 20_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Idle,
    Bound,
    Listening,
    Resolved,
    Routed,
}

type Maker = fn(u32) -> Command;

fn socket_address(ip: Ipv4Addr, port: u16) -> cm::SocketAddress {
    let mut bytes = [0; 28];
    bytes[..2].copy_from_slice(&(libc::AF_INET as u16).to_ne_bytes());
    bytes[2..4].copy_from_slice(&port.to_be_bytes());
    bytes[4..8].copy_from_slice(&ip.octets());
    bytes
}

fn create_id() -> Command {
    let request = cm::CreateId {
        uid: 7,
        ps: port_space::TCP,
        qp_type: qp_type::RC,
        ..Default::default()
    };
    Command::cm(command::CREATE_ID, request).response::<cm::CreateIdResponse>()
}

fn bind(id: u32) -> Command {
    Command::cm(
        command::BIND_IP,
        cm::Bind {
            response: 0,
            addr: socket_address(OWN_ADDRESS, PORT),
            id,
        },
    )
}

fn listen(id: u32) -> Command {
    Command::cm(command::LISTEN, cm::Listen { id, backlog: 8 })
}

fn resolve(id: u32) -> Command {
    let dst_addr = socket_address(OWN_ADDRESS, PORT + 1);
    Command::cm(
        command::RESOLVE_IP,
        cm::ResolveAddress {
            src_addr: socket_address(OWN_ADDRESS, PORT),
            dst_addr,
            id,
            timeout_ms: TIMEOUT_MS,
        },
    )
}

fn route(id: u32) -> Command {
    Command::cm(
        command::RESOLVE_ROUTE,
        cm::ResolveRoute {
            id,
            timeout_ms: TIMEOUT_MS,
        },
    )
}

fn parameters() -> cm::ConnectionParameters {
    cm::ConnectionParameters {
        qp_num: 0x4321,
        private_data_len: 4,
        retry_count: 6,
        valid: 1,
        ..Default::default()
    }
}

fn connect(id: u32) -> Command {
    Command::cm(
        command::CONNECT,
        cm::Connect {
            conn_param: parameters(),
            id,
            ..Default::default()
        },
    )
}

fn get_event() -> Command {
    Command::cm(command::GET_EVENT, cm::GetEvent::default()).response::<cm::Event>()
}

fn set_option(id: u32, optname: u32) -> Command {
    /// Room for any length that a variation can get accepted.
    static VALUE: [u8; 4096] = [16; 4096];
    let request = cm::SetOption {
        optval: address(VALUE.as_ptr()),
        id,
        level: option::ID,
        optname,
        optlen: 1,
    };
    Command::cm(command::SET_OPTION, request)
}

impl Session {
    /// Takes an event, once there is one.
    fn next_event(&mut self) -> Command {
        let ready = poll(
            &mut [PollFd::new(self.cm.fd(), PollFlags::POLLIN)],
            30_000u16,
        );
        assert_eq!(ready, Ok(1), "an event");
        get_event()
    }

    /// The session's one id, in `state`.
    fn id(&mut self, state: State) -> u32 {
        let id = self.once("id", |_| create_id()).number(&[".id"]);
        match state {
            State::Idle => {}
            State::Bound => drop(self.once("bind", |_| bind(id))),
            State::Listening => {
                self.id(State::Bound);
                self.once("listen", |_| listen(id));
            }
            State::Resolved => {
                self.once("resolve", |_| resolve(id));
                self.once("resolved", Self::next_event);
            }
            State::Routed => {
                self.id(State::Resolved);
                self.once("route", |_| route(id));
                self.once("routed", Self::next_event);
            }
        }
        id
    }
}

pub fn add(subjects: &mut Subjects) {
    use State::*;
    subjects.add("cm-create-id", |_| create_id());
    subjects.add("cm-get-no-event", |_| get_event());

    // Each command, and the state in which all its variations are tried.
    let commands: [(&str, State, Maker); 13] = [
        ("bind", Idle, bind),
        ("listen", Bound, listen),
        ("resolve", Idle, resolve),
        ("route", Resolved, route),
        ("connect", Routed, connect),
        ("tos", Idle, |id| set_option(id, option::ID_TOS)),
        ("ack-timeout", Idle, |id| {
            set_option(id, option::ID_ACK_TIMEOUT)
        }),
        ("query", Routed, |id| {
            Command::cm(
                command::QUERY_ROUTE,
                cm::Query {
                    id,
                    ..Default::default()
                },
            )
            .response::<cm::RouteResponse>()
        }),
        ("qp-attributes", Routed, |id| {
            Command::cm(
                command::INIT_QP_ATTR,
                cm::InitQpAttributes {
                    response: 0,
                    id,
                    qp_state: 1,
                },
            )
            .response::<cm::QpAttributes>()
        }),
        ("accept", Listening, |id| {
            Command::cm(
                command::ACCEPT,
                cm::Accept {
                    conn_param: parameters(),
                    id,
                    ..Default::default()
                },
            )
        }),
        ("reject", Listening, |id| {
            Command::cm(
                command::REJECT,
                cm::Reject {
                    id,
                    ..Default::default()
                },
            )
        }),
        ("disconnect", Routed, |id| {
            Command::cm(command::DISCONNECT, cm::Disconnect { id })
        }),
        ("destroy", Routed, |id| {
            Command::cm(
                command::DESTROY_ID,
                cm::DestroyId {
                    id,
                    ..Default::default()
                },
            )
            .response::<cm::DestroyIdResponse>()
        }),
    ];
    for (name, natural, make) in commands {
        for state in [Idle, Bound, Listening, Resolved, Routed] {
            let subject = subjects.add(
                format!("cm-{name}-{state:?}").to_lowercase(),
                move |session| make(session.id(state)),
            );
            if state != natural {
                subject.focus = &["unchanged"];
            }
        }
    }

    let slow: [(&str, State, Maker); 3] = [
        ("resolve", Idle, resolve),
        ("route", Resolved, route),
        ("connect", Routed, connect),
    ];
    for (name, state, make) in slow {
        let subject = subjects.add(format!("cm-{name}-event"), move |session| {
            make(session.id(state))
        });
        subject.focus = &["unchanged"];
        subject.witness = Some(Box::new(Session::next_event));
    }
}
