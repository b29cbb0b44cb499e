//! Every command that the driver sends, in each situation that the kernel treats apart.

use crate::abi::ioctl::{GidEntry, attribute, gid_table, method, object};
use crate::abi::mlx5::{self, uar};
use crate::abi::qp::{self, qp_type};
use crate::abi::verbs::{self, command, extended, srq_type};
use crate::abi::{Layout, flow};
use crate::command::Command;
use crate::qp::State;
use crate::session::Session;

type Maker = Box<dyn Fn(&mut Session) -> Command>;

/// What a command's success does to its session.
pub enum Effect {
    /// Nothing that the next variation would notice.
    Harmless,
    MovesQp,
    Lasting,
}

/// A good command, whose variations are compared.
pub struct Subject {
    pub name: String,
    pub command: Maker,
    pub effect: Effect,
    /// If not empty, only the variations whose names hold one of these words are compared.
    pub focus: &'static [&'static str],
    /// A command that shows what success has changed. Its answers are compared too.
    pub witness: Option<Maker>,
}

#[derive(Default)]
pub struct Subjects(Vec<Subject>);

impl Subjects {
    pub fn add(
        &mut self,
        name: impl Into<String>,
        command: impl Fn(&mut Session) -> Command + 'static,
    ) -> &mut Subject {
        self.0.push(Subject {
            name: name.into(),
            command: Box::new(command),
            effect: Effect::Lasting,
            focus: &[],
            witness: None,
        });
        self.0.last_mut().expect("just added")
    }

    /// Adds a command that changes nothing, or that only makes one more object.
    fn repeatable(
        &mut self,
        name: impl Into<String>,
        command: impl Fn(&mut Session) -> Command + 'static,
    ) {
        self.add(name, command).effect = Effect::Harmless;
    }
}

pub fn uverbs(ethernet: bool) -> Vec<Subject> {
    let mut subjects = Subjects::default();
    device(&mut subjects);
    queues(&mut subjects);
    queue_pairs(&mut subjects, ethernet);
    destruction(&mut subjects, ethernet);
    subjects.0
}

pub fn rdma_cm(_ethernet: bool) -> Vec<Subject> {
    let mut subjects = Subjects::default();
    crate::cm::add(&mut subjects);
    subjects.0
}

fn device(subjects: &mut Subjects) {
    subjects.add("get-context", Session::get_context);
    subjects.repeatable("alloc-async-fd", Session::alloc_async_fd);
    subjects.repeatable("query-device", |session| {
        session.context();
        Command::extended(extended::QUERY_DEVICE, verbs::QueryDevice::default())
            .response::<verbs::QueryDeviceResponse>()
            .driver_response::<mlx5::QueryDeviceResponse>()
    });
    subjects.repeatable("query-port", Session::query_port);
    subjects.repeatable("query-gid", Session::query_gid);
    subjects.repeatable("query-gid-table", |session| {
        session.context();
        Command::method(object::DEVICE, method::QUERY_GID_TABLE)
            .input(
                gid_table::ENTRY_SIZE,
                "entry_size",
                size_of::<GidEntry>() as u64,
            )
            .input(gid_table::FLAGS, "flags", 0u32)
            .output::<[GidEntry; 16]>(gid_table::RESP_ENTRIES, "gid_entries")
            .output::<u64>(gid_table::RESP_NUM_ENTRIES, "gid_count")
    });
    subjects.repeatable("alloc-pd", Session::alloc_pd);
    subjects.repeatable("alloc-pd-without-context", |_| {
        Command::numbered(command::ALLOC_PD, verbs::AllocPd::default())
            .response::<verbs::AllocPdResponse>()
    });
    subjects.repeatable("register", Session::register);
    subjects.repeatable("alloc-uar", Session::alloc_uar);
    subjects.repeatable("open-xrcd", Session::open_xrcd);
    subjects.repeatable("create-ah", Session::create_ah);
}

fn queues(subjects: &mut Subjects) {
    subjects.repeatable("create-channel", Session::create_channel);
    subjects.repeatable("create-cq", Session::create_cq);
    for (name, kind) in [
        ("basic", srq_type::BASIC),
        ("xrc", srq_type::XRC),
        ("tag", srq_type::TM),
    ] {
        subjects.repeatable(format!("create-srq-{name}"), move |session| {
            session.create_srq(kind)
        });
    }
    let query = |session: &mut Session| {
        let request = verbs::QuerySrq {
            srq_handle: session.srq(),
            ..Default::default()
        };
        Command::numbered(command::QUERY_SRQ, request).response::<verbs::QuerySrqResponse>()
    };
    subjects.repeatable("query-srq", query);
    let modify = subjects.add("modify-srq", |session| {
        let request = verbs::ModifySrq {
            srq_handle: session.srq(),
            attr_mask: 2,
            max_wr: 0,
            srq_limit: 5,
        };
        Command::numbered(command::MODIFY_SRQ, request)
    });
    modify.effect = Effect::Harmless;
    modify.witness = Some(Box::new(query));
}

fn queue_pairs(subjects: &mut Subjects, ethernet: bool) {
    let types = [
        ("rc", qp_type::RC),
        ("uc", qp_type::UC),
        ("ud", qp_type::UD),
        ("xrc-initiator", qp_type::XRC_INI),
        ("xrc-target", qp_type::XRC_TGT),
        ("raw", qp_type::RAW_PACKET),
    ];
    for (name, kind) in types
        .into_iter()
        .filter(|&(_, kind)| ethernet || kind != qp_type::RAW_PACKET)
    {
        subjects.repeatable(format!("create-qp-{name}"), move |session| {
            session.create_qp(kind, false)
        });
        subjects.repeatable(format!("query-qp-{name}"), move |session| {
            session.query_qp(kind, State::Reset)
        });
        for (to, state) in [
            ("init", State::Init),
            ("rtr", State::Rtr),
            ("rts", State::Rts),
            ("reset", State::Reset),
        ] {
            let modify = subjects.add(format!("modify-qp-{name}-{to}"), move |session| {
                session.modify_qp(kind, state)
            });
            modify.effect = Effect::MovesQp;
            modify.witness = Some(Box::new(move |session| {
                session.query_qp(kind, State::Reset)
            }));
            // The types differ in which attributes they take, and hardly in their values.
            modify.focus = match (kind, state) {
                (_, State::Reset) => &["unchanged", "repeated", ".qp_state"],
                (qp_type::RC, _) => &[],
                _ => &["unchanged", "repeated", ".qp_state", "attr_mask"],
            };
        }
    }
    subjects.repeatable("create-qp-rc-on-srq", |session| {
        session.create_qp(qp_type::RC, true)
    });
    subjects.repeatable("open-qp", Session::open_qp);
    subjects.add("attach", |session| session.multicast(command::ATTACH_MCAST));
    subjects.add("detach", |session| {
        session.once("attach", |session| session.multicast(command::ATTACH_MCAST));
        session.multicast(command::DETACH_MCAST)
    });
    if ethernet {
        subjects.add("create-flow", Session::create_flow);
    }
}

/// Destroys an object that reports no events, by the session's transport.
fn destroy(session: &Session, (object, method): (u16, u16), code: u32, handle: u32) -> Command {
    if session.by_method() {
        return Command::method(object, method).object(
            attribute::DESTROY_PD_HANDLE,
            "handle",
            handle,
        );
    }
    Command::numbered(code, verbs::DeallocPd { pd_handle: handle })
}

/// Destroys a CQ, an SRQ or a QP, whose commands differ only in their numbers and response.
fn destroy_queue<R: Layout>(session: &Session, ids: (u16, u16), code: u32, handle: u32) -> Command {
    if session.by_method() {
        return destroy(session, ids, code, handle)
            .output::<R>(attribute::DESTROY_CQ_RESP, "response");
    }
    Command::numbered(
        code,
        verbs::DestroyCq {
            cq_handle: handle,
            ..Default::default()
        },
    )
    .response::<R>()
}

fn destruction(subjects: &mut Subjects, ethernet: bool) {
    type Make = fn(&mut Session) -> Command;
    let pd: Make = |session| {
        let handle = session.pd();
        destroy(
            session,
            (object::PD, method::PD_DESTROY),
            command::DEALLOC_PD,
            handle,
        )
    };
    let xrcd: Make = |session| {
        let handle = session.xrcd();
        destroy(
            session,
            (object::XRCD, method::XRCD_DESTROY),
            command::CLOSE_XRCD,
            handle,
        )
    };
    let cq: Make = |session| {
        let handle = session.cq();
        destroy_queue::<verbs::DestroyCqResponse>(
            session,
            (object::CQ, method::CQ_DESTROY),
            command::DESTROY_CQ,
            handle,
        )
    };
    let srq: Make = |session| {
        let handle = session.srq();
        destroy_queue::<verbs::DestroySrqResponse>(
            session,
            (object::SRQ, method::SRQ_DESTROY),
            command::DESTROY_SRQ,
            handle,
        )
    };
    let qp: Make = |session| {
        let handle = session.qp(qp_type::UD, State::Init);
        destroy_queue::<qp::DestroyQpResponse>(
            session,
            (object::QP, method::QP_DESTROY),
            command::DESTROY_QP,
            handle,
        )
    };
    let parents: [(&str, Make, Make); 5] = [
        ("pd", pd, Session::register),
        ("xrcd", xrcd, |session| session.create_srq(srq_type::XRC)),
        ("cq", cq, |session| session.create_qp(qp_type::RC, false)),
        ("srq", srq, |session| session.create_qp(qp_type::RC, true)),
        ("qp", qp, |session| session.multicast(command::ATTACH_MCAST)),
    ];
    for (name, command, child) in parents {
        subjects.add(format!("destroy-{name}"), command);
        subjects.add(format!("destroy-{name}-in-use"), move |session| {
            session.once("child", child);
            command(session)
        });
    }
    subjects.add("destroy-mr", |session| {
        let handle = session.once("mr", Session::register).number(&["handle"]);
        destroy(
            session,
            (object::MR, method::MR_DESTROY),
            command::DEREG_MR,
            handle,
        )
    });
    subjects.add("destroy-ah", |session| {
        let handle = session.once("ah", Session::create_ah).number(&["handle"]);
        destroy(
            session,
            (object::AH, method::AH_DESTROY),
            command::DESTROY_AH,
            handle,
        )
    });
    subjects.add("destroy-uar", |session| {
        let handle = session.once("uar", Session::alloc_uar).number(&["handle"]);
        Command::method(uar::OBJECT_UAR, uar::METHOD_UAR_OBJ_DESTROY).object(
            uar::ATTR_UAR_OBJ_DESTROY_HANDLE,
            "handle",
            handle,
        )
    });
    if ethernet {
        subjects.add("destroy-flow", |session| {
            let flow_handle = session
                .once("flow", Session::create_flow)
                .number(&["handle"]);
            if session.by_method() {
                return destroy(
                    session,
                    (object::FLOW, method::FLOW_DESTROY),
                    extended::DESTROY_FLOW,
                    flow_handle,
                );
            }
            Command::extended(
                extended::DESTROY_FLOW,
                flow::DestroyFlow {
                    comp_mask: 0,
                    flow_handle,
                },
            )
        });
    }
}
