//! The tag endpoint.

use std::ffi::c_void;
use std::mem::{self, MaybeUninit};
use std::os::fd::{AsFd, AsRawFd};
use std::ptr;
use std::time::Duration;

use mlx5_direct::cm::{Options, TagLink};
use mlx5_direct::tagged::{
    Envelope, Event, PeerAddress, PeerId, ReceiveHandle, TagEndpoint, TagError, TagOptions,
    TagRefusal, TagRefused,
};

use crate::arguments::{Array, close, handle, set, sized, slice, slice_mut, timeout};
use crate::cm::{Way, event_code, mlx5d_route};
use crate::completion::{hide, reveal, start_or_null};
use crate::device::mlx5d_pd;
use crate::memory::{Pointer, copy_out, mlx5d_buffer};
use crate::qp::{apply_path, mlx5d_path_options};
use crate::request::{mlx5d_memory, with_memory};
use crate::status::{Outcome, Problem, guard, mlx5d_status};

/// Sends and receives by tag, with many peers. A peer is a number that is never 0.
pub struct mlx5d_tags(TagEndpoint);

/// The connection behind one peer of a tag endpoint.
pub struct mlx5d_tag_link(TagLink);

/// How to make a tag endpoint. Zero is each field's default.
#[repr(C)]
pub struct mlx5d_tag_options {
    /// `sizeof` this struct.
    pub size: usize,
    pub path: *const mlx5d_path_options,
    /// How often a silent peer is probed.
    pub keepalive_ns: u64,
    /// The most peers, and the most receives and sends that are pending at once.
    pub peers: u32,
    pub receives: u32,
    pub sends: u32,
    /// The peer reads a longer message, through a key that opens only its bytes.
    pub eager_limit: u32,
    /// How long a peer that has sent nothing has to connect its side, before it is probed too.
    pub connect_timeout_ns: u64,
}

/// Names one receive, for cancelling it.
#[repr(C)]
pub struct mlx5d_tag_receive {
    /// Private.
    pub detail: MaybeUninit<[u64; 2]>,
}

/// A message without its data. This struct will not grow.
#[repr(C)]
#[derive(Default)]
pub struct mlx5d_envelope {
    /// 0 if there is no message.
    pub peer: u64,
    pub tag: u64,
    pub len: usize,
}

pub const MLX5D_TAG_SENT: u32 = 1;
pub const MLX5D_TAG_RECEIVED: u32 = 2;
pub const MLX5D_TAG_PEER_FAILED: u32 = 3;
/// The peer can send no more until some of its waiting messages are received.
pub const MLX5D_TAG_PEER_HELD_BACK: u32 = 4;
pub const MLX5D_TAG_OTHER: u32 = 5;
/// A send or an injection that was refused for lack of room can be tried again.
pub const MLX5D_TAG_ROOM_TO_SEND: u32 = 6;

/// A finished send or receive, or news of a peer.
#[repr(C)]
pub struct mlx5d_tag_event {
    pub id: u64,
    pub envelope: mlx5d_envelope,
    /// The operation's buffer or NULL, whether it succeeded or failed. The caller posts or closes it.
    pub buffer: *mut mlx5d_buffer,
    /// The message, if it is in that buffer. Otherwise NULL.
    pub data: *const u8,
    /// One of `MLX5D_TAG_*`.
    pub kind: u32,
    /// `mlx5d_tag_event_check` says why not.
    pub is_ok: bool,
    /// Private.
    pub detail: MaybeUninit<[u64; 9]>,
}

/// The length of one side of a peering, as `mlx5d_tags_add_peer` writes it.
pub const MLX5D_PEER_ADDRESS_BYTES: usize = 76;
const _: () = assert!(MLX5D_PEER_ADDRESS_BYTES == PeerAddress::SIZE);

fn number_of(peer: PeerId) -> u64 {
    // SAFETY: a peer's id is one word that is not zero.
    unsafe { mem::transmute::<PeerId, u64>(peer) }
}

/// Zero is no peer. The endpoint refuses any number that is not one of its own peers'.
fn peer_or_any(number: u64) -> Option<PeerId> {
    // SAFETY: a peer's id is one word that is not zero.
    unsafe { mem::transmute::<u64, Option<PeerId>>(number) }
}

fn peer_of(number: u64) -> Outcome<PeerId> {
    peer_or_any(number).ok_or_else(|| Problem::TagRefused(TagRefusal::UnknownPeer).record())
}

fn refused<T>(refused: TagRefused<T>) -> (mlx5d_status, T) {
    (Problem::TagRefused(refused.reason).record(), refused.buffer)
}

impl mlx5d_envelope {
    fn of(envelope: Option<Envelope>) -> Self {
        envelope.map_or_else(Self::default, |it| Self {
            peer: number_of(it.peer),
            tag: it.tag,
            len: it.len,
        })
    }
}

impl mlx5d_tag_event {
    fn new(kind: u32, status: Result<(), TagError>) -> Self {
        Self {
            id: 0,
            envelope: mlx5d_envelope::default(),
            buffer: ptr::null_mut(),
            data: ptr::null(),
            kind,
            is_ok: status.is_ok(),
            detail: status.err().map_or(MaybeUninit::uninit(), hide),
        }
    }

    fn of_peer(kind: u32, peer: PeerId, error: TagError) -> Self {
        let mut event = Self::new(kind, Err(error));
        event.envelope.peer = number_of(peer);
        event
    }

    fn of(event: Event) -> Self {
        let (kind, done) = match event {
            Event::Sent(done) => (MLX5D_TAG_SENT, done),
            Event::Received(done) => (MLX5D_TAG_RECEIVED, done),
            Event::PeerFailed(peer, fault) => {
                return Self::of_peer(MLX5D_TAG_PEER_FAILED, peer, TagError::PeerFailed(fault));
            }
            Event::PeerHeldBack(peer) => {
                return Self::of_peer(MLX5D_TAG_PEER_HELD_BACK, peer, TagError::PeerHeldBack(peer));
            }
            Event::RoomToSend => return Self::new(MLX5D_TAG_ROOM_TO_SEND, Ok(())),
            other => return Self::new(MLX5D_TAG_OTHER, other.into_result().map(drop)),
        };
        let mut event = Self::new(kind, done.status());
        (event.id, event.envelope) = (done.id(), mlx5d_envelope::of(done.envelope()));
        event.data = start_or_null(done.data());
        event.buffer = done
            .into_buffer()
            .map_or(ptr::null_mut(), Pointer::into_handle);
        event
    }
}

/// Creates a tag endpoint, with a completion queue of its own. `options` may be NULL.
///
/// Memory: the caller closes `*tags`.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_create(
    pd: Option<&mlx5d_pd>,
    options: *const mlx5d_tag_options,
    tags: Option<&mut *mut mlx5d_tags>,
) -> mlx5d_status {
    guard(|| {
        cleared!(tags);
        given!(pd);
        // SAFETY: the struct is as long as its `size` says (rule 1).
        let given = unsafe { sized(options) }?;
        let mut options = TagOptions::default();
        set(&mut options.peers, given.peers);
        set(&mut options.receives, given.receives);
        set(&mut options.sends, given.sends);
        set(&mut options.eager_limit, given.eager_limit);
        if given.keepalive_ns != 0 {
            options.keepalive = Some(Duration::from_nanos(given.keepalive_ns));
        }
        if given.connect_timeout_ns != 0 {
            options.connect_timeout = Duration::from_nanos(given.connect_timeout_ns);
        }
        // SAFETY: the path is as long as its `size` says (rule 1).
        unsafe { apply_path(given.path, &mut options.connection) }?;
        *tags = handle(mlx5d_tags(pd.0.create_tag_endpoint(&options)?));
        Ok(())
    })
}

/// Adds a peer to connect by hand, and writes the `MLX5D_PEER_ADDRESS_BYTES` bytes that it needs.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_add_peer(
    tags: Option<&mut mlx5d_tags>,
    peer: Option<&mut u64>,
    bytes: *mut u8,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(tags, peer);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice_mut(bytes, len, "bytes") }?;
        // The length is checked before there is a peer to undo.
        copy_out(&[0; PeerAddress::SIZE], bytes)?;
        let added = tags.0.create_peer()?;
        *peer = number_of(added);
        copy_out(&tags.0.address(added)?.to_bytes(), bytes)
    })
}

/// Connects a new peer to the address that the other side's `mlx5d_tags_add_peer` wrote.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_connect(
    tags: Option<&mut mlx5d_tags>,
    peer: u64,
    bytes: *const u8,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(tags);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes, len, "bytes") }?;
        Ok(tags
            .0
            .connect(peer_of(peer)?, &PeerAddress::from_bytes(bytes)?)?)
    })
}

/// Adds the peer at the end of a route, and asks for the connection or accepts it, without waiting.
/// It uses the route up.
///
/// Memory: the caller closes `*link`. The caller still closes the route.
/// Threads: one at a time for `tags` and for `route`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_start(
    tags: Option<&mut mlx5d_tags>,
    route: Option<&mut mlx5d_route>,
    peer: Option<&mut u64>,
    link: Option<&mut *mut mlx5d_tag_link>,
) -> mlx5d_status {
    guard(|| {
        cleared!(link);
        given!(tags, route, peer);
        let options = Options::on(tags.0.protection_domain()).peer_timeout(route.peer_timeout);
        let started = match route.take()? {
            Way::Out(route) => route.start_tagged(&mut tags.0, &options),
            Way::In(request) => request.start_tagged(&mut tags.0, &options),
        }?;
        *peer = number_of(started.peer());
        *link = handle(mlx5d_tag_link(started));
        Ok(())
    })
}

/// Waits for the end of the handshake.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `link` and for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tag_link_establish(
    link: Option<&mut mlx5d_tag_link>,
    tags: Option<&mut mlx5d_tags>,
) -> mlx5d_status {
    guard(|| {
        given!(link, tags);
        Ok(link.0.establish(&mut tags.0)?)
    })
}

/// Gives the next `MLX5D_EVENT_*`, without waiting.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `link` and for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tag_link_next_event(
    link: Option<&mut mlx5d_tag_link>,
    tags: Option<&mut mlx5d_tags>,
    event: Option<&mut u32>,
) -> mlx5d_status {
    guard(|| {
        given!(link, tags, event);
        *event = event_code(link.0.next_event(&mut tags.0)?);
        Ok(())
    })
}

/// Gives a descriptor that is readable when the link may have an event.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `link`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tag_link_fd(
    link: Option<&mut mlx5d_tag_link>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(link, fd);
        *fd = link.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Closes it. That ends the connection at once, so call `mlx5d_tags_finish` first. NULL is ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tag_link_close(tag_link: Option<Box<mlx5d_tag_link>>) -> mlx5d_status {
    close(tag_link)
}

/// Disconnects a peer, discards its waiting messages, and forgets it.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_remove_peer(tags: Option<&mut mlx5d_tags>, peer: u64) -> mlx5d_status {
    guard(|| {
        given!(tags);
        Ok(tags.0.remove_peer(peer_of(peer)?)?)
    })
}

/// Sends a range of a buffer or of a region.
///
/// Memory: after a success the endpoint has the buffer.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_send(
    tags: Option<&mut mlx5d_tags>,
    id: u64,
    peer: u64,
    tag: u64,
    memory: Option<&mlx5d_memory>,
) -> mlx5d_status {
    guard(|| {
        given!(tags, memory);
        let peer = peer_of(peer)?;
        with_memory!(memory, |source| tags
            .0
            .send(id, peer, tag, source)
            .map_err(refused))
    })
}

/// Sends a copy of a short message, which has no event.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_inject(
    tags: Option<&mut mlx5d_tags>,
    peer: u64,
    tag: u64,
    bytes: *const c_void,
    len: usize,
) -> mlx5d_status {
    guard(|| {
        given!(tags);
        // SAFETY: the array is as long as its count says (rule 1).
        let bytes = unsafe { slice(bytes.cast(), len, "bytes") }?;
        tags.0
            .inject(peer_of(peer)?, tag, bytes)
            .map_err(|reason| Problem::TagRefused(reason).record())
    })
}

/// Posts a receive for the earliest message whose tag equals `tag` in the bits of `mask`. A `peer`
/// of 0 is any. `receive` may be NULL.
///
/// Memory: after a success the endpoint has the buffer.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_recv(
    tags: Option<&mut mlx5d_tags>,
    id: u64,
    peer: u64,
    tag: u64,
    mask: u64,
    memory: Option<&mlx5d_memory>,
    receive: Option<&mut mlx5d_tag_receive>,
) -> mlx5d_status {
    guard(|| {
        given!(tags, memory);
        let posted = with_memory!(memory, |target| match peer_or_any(peer) {
            None => tags.0.recv(id, tag, mask, target),
            Some(peer) => tags.0.recv_from(id, peer, tag, mask, target),
        }
        .map_err(refused))?;
        if let Some(receive) = receive {
            receive.detail = hide(Some(posted));
        }
        Ok(())
    })
}

/// Asks for a receive to end as `MLX5D_CANCELLED`. Its event says whether a message came first.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_cancel(
    tags: Option<&mut mlx5d_tags>,
    receive: Option<&mlx5d_tag_receive>,
) -> mlx5d_status {
    guard(|| {
        given!(tags, receive);
        // SAFETY: `mlx5d_tags_recv` wrote it, or it is zero, which is `None` (rule 5).
        let receive: Option<ReceiveHandle> = unsafe { reveal(&receive.detail) };
        given!(receive);
        tags.0.cancel(receive);
        Ok(())
    })
}

/// Describes the waiting message that such a receive would take. A `peer` of 0 is any.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_probe(
    tags: Option<&mut mlx5d_tags>,
    peer: u64,
    tag: u64,
    mask: u64,
    envelope: Option<&mut mlx5d_envelope>,
) -> mlx5d_status {
    guard(|| {
        given!(tags, envelope);
        *envelope = mlx5d_envelope::of(match peer_or_any(peer) {
            None => tags.0.probe(tag, mask),
            Some(peer) => tags.0.probe_from(peer, tag, mask),
        });
        Ok(())
    })
}

/// Takes up to `capacity` events, without waiting.
///
/// Memory: the caller gets each event's `buffer`.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_poll(
    tags: Option<&mut mlx5d_tags>,
    events: *mut mlx5d_tag_event,
    size: usize,
    capacity: usize,
    count: Option<&mut usize>,
) -> mlx5d_status {
    guard(|| {
        given!(tags, count);
        *count = 0;
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut events = unsafe { Array::new(events, capacity, size, "`events`") }?;
        while *count < capacity
            && let Some(event) = tags.0.poll()
        {
            events.write(*count, mlx5d_tag_event::of(event));
            *count += 1;
        }
        Ok(())
    })
}

/// Sleeps until there is an event.
///
/// Memory: the caller gets the event's `buffer`.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tags_wait(
    tags: Option<&mut mlx5d_tags>,
    timeout_ns: i64,
    event: *mut mlx5d_tag_event,
    size: usize,
) -> mlx5d_status {
    guard(|| {
        given!(tags);
        // SAFETY: the array is as long as its count and size say (rule 1).
        let mut place = unsafe { Array::new(event, 1, size, "`event`") }?;
        place.write(
            0,
            mlx5d_tag_event::of(tags.0.wait_timeout(timeout(timeout_ns))?),
        );
        Ok(())
    })
}

/// Fails unless the event is of a send or receive that succeeded, so that `mlx5d_last_error` says
/// why.
///
/// Memory: nothing changes hands.
/// Threads: any.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn mlx5d_tag_event_check(event: Option<&mlx5d_tag_event>) -> mlx5d_status {
    guard(|| {
        given!(event);
        if event.is_ok {
            return Ok(());
        }
        if event.kind == 0 {
            return Err(crate::status::unknown("kind", event.kind));
        }
        // SAFETY: an event that has a kind and is no success has its error there (rule 5).
        let error = unsafe { reveal(&event.detail) };
        Err(Problem::Tag(error).record())
    })
}

/// Clears the descriptor, and has it become readable when there is something to poll, or when it is
/// time to look for dead peers, which this call does. Arm, then poll until empty, then sleep. Any other
/// call may make an event without a wake-up, so poll after those too. It fails once the endpoint has.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_arm(tags: Option<&mut mlx5d_tags>) -> mlx5d_status {
    guard(|| {
        given!(tags);
        Ok(tags.0.arm()?)
    })
}

/// Gives the descriptor to sleep on after `mlx5d_tags_arm`.
///
/// Memory: the descriptor stays the library's.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_fd(
    tags: Option<&mut mlx5d_tags>,
    fd: Option<&mut i32>,
) -> mlx5d_status {
    guard(|| {
        given!(tags, fd);
        *fd = tags.0.as_fd().as_raw_fd();
        Ok(())
    })
}

/// Fails if the endpoint or its device has. A loop that only polls calls this now and then.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_check(tags: Option<&mut mlx5d_tags>) -> mlx5d_status {
    guard(|| {
        given!(tags);
        Ok(tags.0.check_health()?)
    })
}

/// Disconnects every peer once all that was sent has arrived, and fails if some has not.
///
/// Memory: nothing changes hands.
/// Threads: one at a time for `tags`.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_finish(
    tags: Option<&mut mlx5d_tags>,
    timeout_ns: i64,
) -> mlx5d_status {
    guard(|| {
        given!(tags);
        Ok(tags.0.close(timeout(timeout_ns))?)
    })
}

/// Closes it. Messages that have not arrived are lost, so call `mlx5d_tags_finish` first. NULL is
/// ignored.
///
/// Memory: the library takes the handle back.
/// Threads: any, once no other call is using the handle.
#[unsafe(no_mangle)]
pub extern "C" fn mlx5d_tags_close(tags: Option<Box<mlx5d_tags>>) -> mlx5d_status {
    close(tags)
}
