//! Tag-matching shared receive queues, and their hidden command QP.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use super::handle::{CREATE, CommandQp, Home, SrqPlan};
use super::{Srq, SrqHandle, SrqOptions};
use crate::mlx5::cq::MessageReader;
use crate::mlx5::operation::Class;
use crate::mlx5::payload::Target;
use crate::mlx5::sq::SendRing;
use crate::mlx5::tm::{ListOptions, TagEntries, TagHandle, TagListRing, UnexpectedCount};
use crate::mlx5::user_index::QueueState;
use crate::mlx5::wqe::{DS_PER_WQEBB, SendGeometry};
use crate::types::{Error, PortNumber, QpType, Refusal, Refused, Result, setters};
use crate::uverbs_ioctl::SrqKind;
use crate::verbs::connect::LocalPath;
use crate::verbs::cq::{CompletionQueue, CqHandle};
use crate::verbs::qp::QpOptions;
use crate::verbs::queue_memory::QueueMemory;
use crate::verbs::{ConnectOptions, GidChoice, ProtectionDomain};

/// How to make a [`TagSrq`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TagSrqOptions {
    /// How many tagged receives the card holds, rounded up to one less than a power of two.
    pub tags: u32,
    /// How many list operations may be outstanding: by default two for each tag, and two more.
    pub operations: u32,
    /// How many buffers for unexpected and untagged messages may be outstanding: 128. Keep at least
    /// [`TagSrq::MIN_UNTAGGED`] posted.
    pub untagged_depth: u32,
    /// The port through which the command QP loops back.
    pub port: PortNumber,
    /// The GID that it uses on RoCE.
    pub gid: GidChoice,
}

impl TagSrqOptions {
    /// A list of at least `tags` entries.
    pub fn new(tags: u32) -> Self {
        let operations = tags.saturating_add(1).saturating_mul(2);
        Self {
            tags,
            operations,
            untagged_depth: 128,
            port: PortNumber::FIRST,
            gid: GidChoice::Auto,
        }
    }

    setters!(operations: u32, untagged_depth: u32, port: PortNumber, gid: GidChoice);

    fn entries(&self) -> u32 {
        self.tags
            .saturating_add(1)
            .checked_next_power_of_two()
            .unwrap_or(u32::MAX)
    }

    /// The capacity that such a queue takes from its CQ.
    pub fn cq_capacity(&self) -> u32 {
        (self.entries() - 1)
            .saturating_mul(2)
            .saturating_add(self.untagged_depth)
            .saturating_add(self.operations)
    }
}

/// A shared receive queue whose card matches messages to receives by tag.
///
/// Its two halves may go to different threads. It derefs to its [`SrqHandle`], for
/// [`QpOptions::srq`](field@crate::QpOptions::srq). Every message to its queue pairs begins with a
/// [`TagHeader`](crate::TagHeader).
#[derive(Debug)]
pub struct TagSrq {
    /// The buffers for messages that match no entry, or have no tag.
    pub untagged: Srq,
    /// The tagged receives.
    pub list: TagList,
}

impl TagSrq {
    /// The fewest untagged buffers that the card is known to work with.
    pub const MIN_UNTAGGED: u32 = 33;
}

impl Deref for TagSrq {
    type Target = SrqHandle;

    fn deref(&self) -> &SrqHandle {
        &self.untagged
    }
}

impl ProtectionDomain {
    /// Creates a tag-matching queue that completes on `cq`, with the loopback QP that edits its list.
    pub fn create_tag_srq(&self, options: &TagSrqOptions, cq: &CqHandle) -> Result<TagSrq> {
        static SERIAL: AtomicU32 = AtomicU32::new(0);
        self.check_tag_options(options)?;
        let entries = TagEntries::new(options.entries());
        let max_tags = entries.capacity();
        let plan = SrqPlan::new(
            self,
            &SrqOptions::new(options.untagged_depth),
            Some(entries),
        )?;
        let memory = plan.home_memory(
            cq,
            SendGeometry::new(options.operations, 1, 0, 1, DS_PER_WQEBB),
        )?;
        // The command QP shares this index, since the card may put either one in a CQE.
        let kind = SrqKind::Tag {
            cq: cq.kernel_handle(),
            max_tags,
            user_index: memory.user_index().for_card(),
        };
        let untagged = plan.create(
            kind,
            Some(Home {
                cq: cq.clone(),
                memory: Arc::clone(&memory),
                xrc_domain: None,
            }),
        )?;
        let commands = self.create_command_qp(&untagged, &memory, cq, options)?;
        let entries = untagged.tag_entries().expect("the plan was given entries");
        // SAFETY: this is the only poster, and it keeps the handle that owns the entries.
        let ring =
            unsafe { TagListRing::new(commands, entries, SERIAL.fetch_add(1, Ordering::Relaxed)) };
        Ok(TagSrq {
            list: TagList {
                ring,
                handle: untagged.handle(),
            },
            untagged,
        })
    }

    fn check_tag_options(&self, options: &TagSrqOptions) -> Result<()> {
        let card = self.device().capabilities().tag_matching;
        let card =
            card.ok_or_else(|| Error::unsupported("tag matching", "the card has no tag list"))?;
        for (field, value, least) in [
            ("tags", options.tags, 1),
            ("operations", options.operations, 1),
            (
                "untagged_depth",
                options.untagged_depth,
                TagSrq::MIN_UNTAGGED,
            ),
        ] {
            if value < least {
                return Err(Error::invalid(
                    CREATE,
                    field,
                    format!("is {value}, under the least of {least}"),
                ));
            }
        }
        Error::check_limit(
            CREATE,
            "tags",
            options.tags,
            card.max_tags.min(u16::MAX.into()),
        )?;
        Error::check_limit(
            CREATE,
            "operations",
            options.operations,
            card.max_operations.min(SendGeometry::MAX_WQEBBS),
        )
    }

    /// From its creation on the QP belongs to `srq`, whose drop undoes a failure here.
    fn create_command_qp(
        &self,
        srq: &SrqHandle,
        memory: &QueueMemory,
        cq: &CqHandle,
        options: &TagSrqOptions,
    ) -> Result<SendRing> {
        let connection = ConnectOptions {
            port: options.port,
            gid: options.gid.clone(),
            ..ConnectOptions::default()
        };
        let path = LocalPath::resolve(self.context(), &connection)?;
        let register = self.device().registers().lend(true)?;
        let granted = (QpOptions::default().srq(srq).scatter_to_cqe(false))
            .send_depth(options.operations)
            .max_inline(0)
            .receive_depth(0)
            .receive_segments(0);
        // SAFETY: the ring's owner keeps the SRQ, which has the memory and the register, and frees them
        // only after it has destroyed this QP.
        let (kernel, ring) =
            unsafe { self.create_qp_on(&granted, memory, &register, [cq; 2], &[Class::TagList]) }?;
        let mut owner = srq.kernel();
        let kernel = &owner.command.insert(CommandQp { kernel, register }).kernel;
        let itself = path.endpoint(kernel.number(), &connection)?;
        path.transitions(QpType::Rc, &itself, &itself, &connection)?
            .iter()
            .try_for_each(|step| kernel.modify(step))?;
        memory.state().set(QueueState::Sending);
        Ok(ring)
    }
}

/// The one editor of a card's tag list.
///
/// After an [`Op::Unexpected`](crate::Op::Unexpected) message, new entries cannot match until the
/// count of such messages has been reported, by [`sync`](Self::sync) or with another operation.
/// Report at least every 16,384 of them.
///
/// Each call is wait-free and uses no locked instruction, while another thread polls. None grows
/// with the list.
#[doc(alias = "ibv_post_srq_ops")]
pub struct TagList {
    ring: TagListRing,
    handle: SrqHandle,
}

impl TagList {
    /// Posts a receive for the first message whose tag equals `tag` in the bits that `mask` sets.
    ///
    /// It completes as [`Op::TagReceive`](crate::Op::TagReceive) or
    /// [`Op::TagRendezvous`](crate::Op::TagRendezvous), perhaps after a notice. An eager message
    /// that is longer than `target` may fail the queue pair that it came by.
    #[inline(always)]
    pub fn add<T: Target>(
        &mut self,
        id: u64,
        tag: u64,
        mask: u64,
        target: T,
    ) -> Result<TagHandle, Refused<T>> {
        self.ring.add(id, tag, mask, target, ListOptions::default())
    }

    /// As [`add`](Self::add), with a notice or a report.
    #[inline(always)]
    pub fn add_with<T: Target>(
        &mut self,
        id: u64,
        tag: u64,
        mask: u64,
        target: T,
        options: ListOptions,
    ) -> Result<TagHandle, Refused<T>> {
        self.ring.add(id, tag, mask, target, options)
    }

    /// Asks the card to give a receive back.
    ///
    /// If no message has matched it, the receive completes as [`Cause::Removed`](crate::Cause::Removed)
    /// and then this request succeeds. Otherwise this one fails as
    /// [`Cause::AlreadyMatched`](crate::Cause::AlreadyMatched), before or after the receive completes.
    #[inline(always)]
    pub fn remove(&mut self, id: u64, receive: TagHandle) -> Result<(), Refusal> {
        self.ring.remove(id, receive, None)
    }

    /// As [`remove`](Self::remove), and reports the unexpected messages that have been dealt with.
    #[inline(always)]
    pub fn remove_and_sync(
        &mut self,
        id: u64,
        receive: TagHandle,
        handled: UnexpectedCount,
    ) -> Result<(), Refusal> {
        self.ring.remove(id, receive, Some(handled))
    }

    /// Reports the unexpected messages that have been dealt with. Its completion has the card's count.
    #[inline]
    pub fn sync(&mut self, id: u64, handled: UnexpectedCount) -> Result<(), Refusal> {
        self.ring.sync(id, handled)
    }

    /// How many receives the list holds.
    pub fn capacity(&self) -> u32 {
        self.handle.tag_entries().map_or(0, TagEntries::capacity)
    }
}

impl Drop for TagList {
    fn drop(&mut self) {
        if let Some(command) = &self.handle.kernel().command {
            command.register.remember(self.ring.commands.register());
        }
    }
}

impl fmt::Debug for TagList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("TagList")
            .field("srq", &self.handle)
            .field("capacity", &self.capacity())
            .finish()
    }
}

impl CompletionQueue {
    /// The tag endpoint's poll. It gives `reader` up to `most` completions, with the messages of `srq`
    /// lent in place, and says whether there were any.
    #[inline(always)]
    pub(crate) fn poll_messages(
        &mut self,
        srq: &mut Srq,
        most: u32,
        reader: &mut impl MessageReader,
    ) -> bool {
        self.ring.poll_messages(&mut srq.ring, most, reader)
    }
}
