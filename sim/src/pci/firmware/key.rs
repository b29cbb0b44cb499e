//! Commands on memory keys.

use super::{Firmware, pages};
use crate::card::{Access, Mkey, MkeyConfig, Network, Region, Translation};
use crate::pci::command::{Answer, Command, Outcome, refuse_if, unimplemented};
use crate::pci::layout::Layout;
use crate::pci::layout::queues::{CreateKeyIn, KeyContext};

const PHYSICAL: u8 = 0;
const PAGE_LIST: u8 = 1;
const KEY_LIST: u8 = 2;
/// Commands name a key by its index, without the low byte.
const INDEX_SHIFT: u32 = 8;

impl Firmware {
    pub(super) fn create_key(&mut self, network: &mut Network, command: &Command) -> Outcome {
        type K = KeyContext;
        let context = command.parse::<CreateKeyIn>()?.get(CreateKeyIn::CONTEXT);
        refuse_if(context.get(K::SIGNATURE), "signature offload")?;
        let (start, free) = (context.get(K::START), context.get(K::FREE));
        let page_shift = context.get(K::LOG_PAGE_SIZE);
        let translation = match context.get(K::MODE_HIGH) << 2 | context.get(K::MODE_LOW) {
            PHYSICAL => Translation::Physical,
            PAGE_LIST => Translation::Direct(Region::Pages {
                pages: pages::<CreateKeyIn>(command),
                page_shift,
                offset: start % (1 << page_shift),
            }),
            KEY_LIST if free => Translation::Indirect,
            mode => {
                return Err(unimplemented(format_args!(
                    "memory keys of access mode {mode}"
                )));
            }
        };
        let mut access = Access::empty();
        access.set(Access::LOCAL_WRITE, context.get(K::LOCAL_WRITE));
        access.set(Access::REMOTE_WRITE, context.get(K::REMOTE_WRITE));
        access.set(Access::REMOTE_READ, context.get(K::REMOTE_READ));
        access.set(Access::REMOTE_ATOMIC, context.get(K::ATOMIC));
        let config = MkeyConfig {
            pd: self.pd(context.get(K::PD)),
            variant: context.get(K::VARIANT),
            access,
            start,
            len: (!context.get(K::LENGTH_64)).then(|| context.get(K::LENGTH)),
            translation,
            free,
            umr: context.get(K::UMR_ENABLED),
            invalidate: context.get(K::REMOTE_INVALIDATE),
        };
        Answer::created(network.create_mkey(self.card, config)?.0 >> INDEX_SHIFT)
    }
}

pub fn destroy(network: &mut Network, command: &Command) -> Outcome {
    Answer::after(network.destroy_mkey(Mkey(command.number::<u32>() << INDEX_SHIFT)))
}
