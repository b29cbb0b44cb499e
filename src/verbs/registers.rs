//! A device's UAR pages, and who has which doorbell register.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Arc, Mutex};

use crate::mlx5::doorbell::Register;
use crate::os::lock;
use crate::types::Result;
use crate::uverbs_ioctl::{Context, Uar, UarKind};

/// The other two registers of a UAR are kept for the card's fast-path doorbells.
const BLUEFLAME_REGISTERS_PER_UAR: usize = 2;

/// A register that nobody has. It remembers its next half, which the card tracks per register.
struct Spare {
    next: AtomicPtr<u8>,
    page_id: u32,
}

#[derive(Default)]
struct BlueFlame {
    pages: Vec<Uar>,
    spare: Vec<Spare>,
    lent: u32,
}

pub(super) struct Registers {
    context: Arc<Context>,
    /// Not write-combined, so each store is one doorbell and any number of queues may share it.
    plain: Uar,
    blueflame: Mutex<BlueFlame>,
    limit: u32,
    half: usize,
}

impl Registers {
    pub(super) fn new(context: &Arc<Context>, limit: u32) -> Result<Self> {
        let half = context.limits().blueflame_register_size as usize / 2;
        Ok(Self {
            context: Arc::clone(context),
            plain: context.alloc_uar(UarKind::NonCached)?,
            blueflame: Mutex::default(),
            limit: if half == 0 { 0 } else { limit },
            half,
        })
    }

    /// The UAR for CQs and plain doorbells, and its page id.
    pub(super) fn plain(&self) -> (NonNull<u8>, u32) {
        (
            NonNull::new(self.plain.mapping.as_mut_ptr())
                .expect("a mapping is never at address zero"),
            self.plain.page_id,
        )
    }

    /// A BlueFlame register if one is wanted and left, and otherwise the shared one.
    pub(super) fn lend(self: &Arc<Self>, want_blueflame: bool) -> Result<RegisterLease> {
        let mut blueflame = lock(&self.blueflame);
        let wanted = want_blueflame && blueflame.lent < self.limit;
        if wanted && blueflame.spare.is_empty() {
            match self.add_page(&mut blueflame) {
                // The firmware's two ways to say that the BAR is full.
                Err(error) if matches!(error.errno(), Some(libc::ENOMEM | libc::EAGAIN)) => {
                    tracing::debug!(%error, "no BlueFlame register is left");
                }
                other => other?,
            }
        }
        let Some(spare) = blueflame.spare.pop_if(|_| wanted) else {
            let (uar, page_id) = self.plain();
            let next = uar.as_ptr().wrapping_add(Register::FIRST_OFFSET).into();
            return Ok(RegisterLease {
                registers: Arc::clone(self),
                spare: Spare { next, page_id },
                half: 0,
            });
        };
        blueflame.lent += 1;
        Ok(RegisterLease {
            registers: Arc::clone(self),
            spare,
            half: self.half,
        })
    }

    fn add_page(&self, blueflame: &mut BlueFlame) -> Result<()> {
        let limits = self.context.limits();
        let page = self.context.alloc_uar(UarKind::BlueFlame)?;
        for uar in (0..limits.uars_per_page).rev() {
            for register in (0..BLUEFLAME_REGISTERS_PER_UAR).rev() {
                let offset = uar as usize * limits.uar_size
                    + Register::FIRST_OFFSET
                    + register * 2 * self.half;
                let next = page.mapping.as_mut_ptr().wrapping_add(offset).into();
                blueflame.spare.push(Spare {
                    next,
                    page_id: page.page_id + uar,
                });
            }
        }
        blueflame.pages.push(page);
        Ok(())
    }
}

/// One send queue's hold on a register. It keeps the page mapped.
pub(super) struct RegisterLease {
    registers: Arc<Registers>,
    spare: Spare,
    half: usize,
}

impl RegisterLease {
    pub(super) fn page_id(&self) -> u32 {
        self.spare.page_id
    }

    pub(super) fn is_blueflame(&self) -> bool {
        self.half != 0
    }

    pub(super) fn register(&self) -> Register {
        let next = NonNull::new(self.spare.next.load(Ordering::Relaxed))
            .expect("a register is never at address zero");
        Register {
            next,
            half: self.half,
        }
    }

    /// Records where the ring left the register, for its next owner.
    pub(super) fn remember(&self, register: Register) {
        self.spare
            .next
            .store(register.next.as_ptr(), Ordering::Relaxed);
    }
}

impl Drop for RegisterLease {
    fn drop(&mut self) {
        if self.is_blueflame() {
            let mut blueflame = lock(&self.registers.blueflame);
            blueflame.lent -= 1;
            blueflame.spare.push(Spare {
                next: (*self.spare.next.get_mut()).into(),
                page_id: self.spare.page_id,
            });
        }
    }
}
