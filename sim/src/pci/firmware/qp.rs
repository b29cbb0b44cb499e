//! Commands on queue pairs.

use super::completion::choose_stamps;
use super::{Firmware, ring};
use crate::card::{
    Access, Address, GlobalRoute, Link, Network, QpChanges, QpConfig, QpNumber, QpState, Receive,
    Scatter, Transport,
};
use crate::pci::command::{
    Answer, Command, Opcode, Outcome, Refusal, Status, no_such, refuse_if, unimplemented,
};
use crate::pci::layout::port::MulticastIn;
use crate::pci::layout::queues::{AddressPath as Path, QpAnswer, QpCommand, QpContext as Qp};
use crate::pci::layout::{Field, Layout, Value};

impl Firmware {
    pub(super) fn create_qp(&mut self, network: &mut Network, command: &Command) -> Outcome {
        const OWN_RING: u8 = 0;
        const SHARED_RING: u8 = 1;
        let input: QpCommand = command.parse()?;
        let context = input.get(QpCommand::CONTEXT);
        let transport = transport(&context)?;
        let sends = !context.get(Qp::NO_SQ);
        let receive = match (transport, context.get(Qp::RQ_TYPE)) {
            (Transport::DcInitiator, _) => Receive::None,
            (Transport::Xrc, _) if sends => Receive::None,
            (Transport::Xrc, _) => Receive::Xrc(context.get(Qp::XRC_DOMAIN).into()),
            (_, OWN_RING) => Receive::Own {
                log_size: context.get(Qp::LOG_RQ_SIZE),
                log_stride: context.get(Qp::LOG_RQ_STRIDE) + 4,
            },
            (_, SHARED_RING) => Receive::Shared(context.get(Qp::SRQ).into()),
            _ => Receive::None,
        };
        let receives = matches!(receive, Receive::Own { .. } | Receive::Shared(_));
        let config = QpConfig {
            uar: sends.then(|| context.get(Qp::UAR).into()),
            ring: ring::<QpCommand>(
                command,
                context.get(Qp::LOG_PAGE_SIZE),
                context.get(Qp::PAGE_OFFSET),
            ),
            record: context.get(Qp::RECORD),
            log_send_size: sends.then(|| context.get(Qp::LOG_SQ_SIZE)),
            receive,
            send_cq: sends.then(|| context.get(Qp::SEND_CQ).into()),
            receive_cq: receives.then(|| context.get(Qp::RECEIVE_CQ).into()),
            user_index: context.get(Qp::USER_INDEX),
            responder_scatter: scatter(context.get(Qp::RESPONDER_SCATTER)),
            requester_scatter: scatter(context.get(Qp::REQUESTER_SCATTER)),
            block_multicast_loopback: context.get(Qp::BLOCK_MULTICAST_LOOPBACK),
            // The kernel asks for it whatever the capabilities say.
            rendezvous_offload: context.get(Qp::RENDEZVOUS_OFFLOAD)
                && self.profile.rendezvous_offload,
            signatures: context.get(Qp::WQE_SIGNATURE),
            ..QpConfig::new(transport, self.pd(context.get(Qp::PD)))
        };
        let cqs = [config.send_cq, config.receive_cq];
        let qp = network.create_qp(self.card, config)?;
        for cq in cqs.into_iter().flatten() {
            choose_stamps(network, cq, context.get(Qp::TS_FORMAT))?;
        }
        self.qps.insert(qp, context);
        let ece = self.profile.ece_at_creation(input.get(QpCommand::ECE));
        Answer::of(&(QpAnswer::zeroed().with(QpAnswer::NUMBER, qp.0)).with(QpAnswer::ECE, ece))
    }

    pub(super) fn modify_qp(
        &mut self,
        network: &mut Network,
        opcode: Opcode,
        command: &Command,
    ) -> Outcome {
        let qp: QpNumber = command.number();
        let mut context = self
            .qps
            .get(&qp)
            .ok_or_else(|| no_such("queue pair", qp.0))?
            .clone();
        let (from, to) = match opcode {
            Opcode::ResetToInit => (QpState::Reset, QpState::Init),
            Opcode::InitToInit => (QpState::Init, QpState::Init),
            Opcode::InitToRtr => (QpState::Init, QpState::Rtr),
            Opcode::RtrToRts => (QpState::Rtr, QpState::Rts),
            Opcode::RtsToRts => (QpState::Rts, QpState::Rts),
            Opcode::SqErrorToRts => (QpState::SqError, QpState::Rts),
            Opcode::ToError => {
                return Answer::after(network.modify_qp(qp, QpState::Error, &QpChanges::default()));
            }
            _ => {
                network.modify_qp(qp, QpState::Reset, &QpChanges::default())?;
                // The card forgets every attribute, so its context must too.
                for step in [Opcode::ResetToInit, Opcode::InitToRtr, Opcode::RtrToRts] {
                    merge(&mut context, step, &QpCommand::zeroed());
                }
                self.qps.insert(qp, context.with(Qp::PATH, Path::zeroed()));
                return Answer::done();
            }
        };
        let state = network.query_qp(qp)?.state;
        if state != from {
            return Err(Status::BadResourceState
                .because(format!("the queue pair is in {state:?}, not {from:?}")));
        }
        let input: QpCommand = command.parse()?;
        refuse_if(input.get(QpCommand::SET_ALTERNATE_PATH), "alternate paths")?;
        merge(&mut context, opcode, &input);
        let connected = matches!(
            transport(&context)?,
            Transport::Rc | Transport::Uc | Transport::Xrc
        );
        let (receiving, sending) = (opcode == Opcode::InitToRtr, opcode == Opcode::RtrToRts);
        let path = context.get(Qp::PATH);
        let mut access = Access::empty();
        access.set(Access::REMOTE_READ, context.get(Qp::REMOTE_READ));
        access.set(Access::REMOTE_WRITE, context.get(Qp::REMOTE_WRITE));
        access.set(Access::REMOTE_ATOMIC, context.get(Qp::REMOTE_ATOMIC));
        let changes = QpChanges {
            access: Some(access),
            pkey_index: Some(path.get(Path::PKEY_INDEX)),
            qkey: Some(context.get(Qp::QKEY)),
            counters: Some(self.counters.set(context.get(Qp::COUNTER_SET))),
            address: (receiving && connected).then(|| address(&path, self.profile.link)),
            remote_qp: receiving.then(|| context.get(Qp::REMOTE_QP)),
            mtu: receiving.then(|| 128 << context.get(Qp::MTU)),
            receive_psn: receiving.then(|| context.get(Qp::RECEIVE_PSN)),
            log_responder_depth: receiving.then(|| context.get(Qp::LOG_READS_IN)),
            min_rnr_timer: Some(context.get(Qp::RNR_TIMER)),
            send_psn: sending.then(|| context.get(Qp::SEND_PSN)),
            timeout: sending.then(|| path.get(Path::ACK_TIMEOUT)),
            retry_count: sending.then(|| context.get(Qp::RETRIES)),
            rnr_retry: sending.then(|| context.get(Qp::RNR_RETRIES)),
            log_initiator_depth: sending.then(|| context.get(Qp::LOG_READS_OUT)),
        };
        if opcode == Opcode::ResetToInit {
            // The kernel's UMR queue pair learns its domain only now.
            network.set_qp_pd(qp, self.pd(context.get(Qp::PD)))?;
        }
        network.modify_qp(qp, to, &changes)?;
        self.qps.insert(qp, context);
        let ece = self.profile.ece_at_modification(input.get(QpCommand::ECE));
        Answer::of(&QpAnswer::zeroed().with(QpAnswer::ECE, ece))
    }

    pub(super) fn query_qp(&self, network: &Network, qp: QpNumber) -> Outcome {
        let status = network.query_qp(qp)?;
        let context = self
            .qps
            .get(&qp)
            .ok_or_else(|| no_such("queue pair", qp.0))?;
        let state = match status.state {
            QpState::Reset => 0,
            QpState::Init => 1,
            QpState::Rtr => 2,
            QpState::Rts => 3,
            QpState::SqError => 4,
            QpState::Sqd => 5,
            QpState::Error => 6,
        };
        let live = context
            .clone()
            .with(Qp::STATE, state)
            .with(Qp::SEND_PSN, status.attributes.send_psn)
            .with(Qp::RECEIVE_PSN, status.attributes.receive_psn);
        Answer::of(&QpCommand::zeroed().with(QpCommand::CONTEXT, live))
    }

    /// Destroys a queue pair, or an Ethernet queue.
    pub(super) fn destroy_qp(&mut self, network: &mut Network, qp: QpNumber) -> Outcome {
        network.destroy_qp(qp)?;
        self.qps.remove(&qp);
        self.queues.remove(&qp);
        Answer::done()
    }
}

pub fn change_membership(network: &mut Network, opcode: Opcode, command: &Command) -> Outcome {
    let input: MulticastIn = command.parse()?;
    let (qp, group) = (
        input.get(MulticastIn::QP).into(),
        input.get(MulticastIn::GROUP),
    );
    Answer::after(match opcode {
        Opcode::AttachMulticast => network.attach_multicast(qp, group),
        _ => network.detach_multicast(qp, group),
    })
}

/// Takes into `context` the fields that a transition always sets, and the optional ones it names.
fn merge(context: &mut Qp, opcode: Opcode, input: &QpCommand) {
    fn take<L: Layout, T: Value>(into: &mut L, from: &L, wanted: bool, fields: &[Field<L, T>]) {
        for field in fields.iter().filter(|_| wanted) {
            into.set(*field, from.get(*field));
        }
    }
    let given = &input.get(QpCommand::CONTEXT);
    let initial = opcode == Opcode::ResetToInit;
    let (receiving, sending) = (opcode == Opcode::InitToRtr, opcode == Opcode::RtrToRts);
    let optional = |flag| initial || input.get(flag);

    take(context, given, initial, &[Qp::PD]);
    take(context, given, initial, &[Qp::COUNTER_SET]);
    take(context, given, optional(QpCommand::SET_QKEY), &[Qp::QKEY]);
    take(
        context,
        given,
        optional(QpCommand::SET_REMOTE_READ),
        &[Qp::REMOTE_READ],
    );
    take(
        context,
        given,
        optional(QpCommand::SET_REMOTE_WRITE),
        &[Qp::REMOTE_WRITE],
    );
    take(
        context,
        given,
        optional(QpCommand::SET_REMOTE_ATOMIC),
        &[Qp::REMOTE_ATOMIC],
    );
    take(
        context,
        given,
        receiving || optional(QpCommand::SET_RNR_TIMER),
        &[Qp::RNR_TIMER],
    );
    take(context, given, receiving, &[Qp::MTU, Qp::LOG_READS_IN]);
    take(context, given, receiving, &[Qp::REMOTE_QP, Qp::RECEIVE_PSN]);
    take(
        context,
        given,
        sending,
        &[Qp::RETRIES, Qp::RNR_RETRIES, Qp::LOG_READS_OUT],
    );
    take(context, given, sending, &[Qp::SEND_PSN]);

    let (old_path, given_path) = (&context.get(Qp::PATH), &given.get(Qp::PATH));
    let mut path = if receiving { given_path } else { old_path }.clone();
    path.set(Path::PORT, super::PORT);
    take(&mut path, old_path, true, &[Path::PKEY_INDEX]);
    take(
        &mut path,
        given_path,
        optional(QpCommand::SET_PKEY_INDEX),
        &[Path::PKEY_INDEX],
    );
    take(&mut path, given_path, sending, &[Path::ACK_TIMEOUT]);
    context.set(Qp::PATH, path);
}

fn transport(context: &Qp) -> Result<Transport, Refusal> {
    Ok(match context.get(Qp::SERVICE) {
        0x0 => Transport::Rc,
        0x1 => Transport::Uc,
        0x2 => Transport::Ud,
        0x3 => Transport::Xrc,
        0x5 => Transport::DcInitiator,
        0x7 => Transport::Smi,
        0x8 => Transport::Gsi,
        0xc => Transport::Umr,
        other => return Err(unimplemented(format_args!("service type {other}"))),
    })
}

/// Requesters repeat the responder's code in the upper half of the byte.
pub(super) fn scatter(code: u8) -> Scatter {
    match code & 0xf {
        1 => Scatter::Bytes32,
        2 => Scatter::Bytes64,
        _ => Scatter::Off,
    }
}

fn address(path: &Path, link: Link) -> Address {
    let ethernet = link == Link::Ethernet;
    Address {
        lid: path.get(Path::LID),
        mac: path.get(Path::MAC),
        service_level: path.get(if ethernet {
            Path::ETHERNET_PRIORITY
        } else {
            Path::SERVICE_LEVEL
        }),
        // RoCE always routes globally, and the kernel leaves the flag clear there.
        global: (ethernet || path.get(Path::GLOBAL)).then(|| GlobalRoute {
            gid: path.get(Path::GID),
            source_index: path.get(Path::GID_INDEX),
            hop_limit: path.get(Path::HOP_LIMIT),
            traffic_class: path.get(Path::TRAFFIC_CLASS),
            flow_label: path.get(Path::FLOW_LABEL),
        }),
    }
}
