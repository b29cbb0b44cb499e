//! A firmware command, its answer, and the ways to refuse it.

use super::layout::function::{CommandIn, CommandOut};
use super::layout::{Layout, list};
use crate::card::CommandError;

macro_rules! opcodes {
    ($($name:ident = $code:literal,)*) => {
        /// The commands that the card implements.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Opcode {
            $($name = $code,)*
        }

        impl Opcode {
            pub fn from_code(code: u16) -> Option<Self> {
                match code {
                    $($code => Some(Self::$name),)*
                    _ => None,
                }
            }
        }
    };
}

opcodes! {
    QueryHcaCap = 0x100, QueryAdapter = 0x101, InitHca = 0x102, TeardownHca = 0x103,
    EnableHca = 0x104, DisableHca = 0x105, QueryPages = 0x107, ManagePages = 0x108,
    SetHcaCap = 0x109,
    QueryIssi = 0x10a, SetIssi = 0x10b,
    CreateKey = 0x200, DestroyKey = 0x202,
    CreateEq = 0x301, DestroyEq = 0x302,
    CreateCq = 0x400, DestroyCq = 0x401, ModifyCq = 0x403,
    CreateQp = 0x500, DestroyQp = 0x501, ResetToInit = 0x502, InitToRtr = 0x503, RtrToRts = 0x504,
    RtsToRts = 0x505, SqErrorToRts = 0x506, ToError = 0x507, ToReset = 0x50a, QueryQp = 0x50b,
    Mad = 0x50d, InitToInit = 0x50e,
    ArmXrq = 0x703, CreateXrcSrq = 0x705, DestroyXrcSrq = 0x706, QueryXrcSrq = 0x707,
    ArmXrcSrq = 0x708, CreateXrq = 0x717, DestroyXrq = 0x718, QueryXrq = 0x719,
    CreateDcTarget = 0x710, DestroyDcTarget = 0x711, DrainDcTarget = 0x712, QueryDcTarget = 0x713,
    QueryVportState = 0x750, QueryNicVport = 0x754, ModifyNicVport = 0x755, SetRoceAddress = 0x761,
    QueryHcaVport = 0x762, ModifyHcaVport = 0x763, QueryGid = 0x764, QueryPkey = 0x765,
    QueryVportCounter = 0x770, AllocQueueCounter = 0x771, DeallocQueueCounter = 0x772,
    QueryQueueCounter = 0x773,
    AllocPd = 0x800, DeallocPd = 0x801, AllocUar = 0x802, DeallocUar = 0x803,
    AccessRegister = 0x805, AttachMulticast = 0x806, DetachMulticast = 0x807, Nop = 0x80d,
    AllocXrcDomain = 0x80e, DeallocXrcDomain = 0x80f,
    AllocTransportDomain = 0x816, DeallocTransportDomain = 0x817,
    CreateTir = 0x900, ModifyTir = 0x901, DestroyTir = 0x902,
    CreateSq = 0x904, ModifySq = 0x905, DestroySq = 0x906, QuerySq = 0x907,
    CreateRq = 0x908, ModifyRq = 0x909, DestroyRq = 0x90a, QueryRq = 0x90b,
    CreateRmp = 0x90c, ModifyRmp = 0x90d, DestroyRmp = 0x90e, QueryRmp = 0x90f,
    CreateTis = 0x912, ModifyTis = 0x913, DestroyTis = 0x914,
    CreateRqTable = 0x916, ModifyRqTable = 0x917, DestroyRqTable = 0x918,
    SetFlowRoot = 0x92f, CreateFlowTable = 0x930, DestroyFlowTable = 0x931,
    CreateFlowGroup = 0x933, DestroyFlowGroup = 0x934, SetFlowEntry = 0x936,
    DeleteFlowEntry = 0x938, AllocFlowCounter = 0x939, DeallocFlowCounter = 0x93a,
    QueryFlowCounter = 0x93b, ModifyFlowTable = 0x93c,
}

/// The status of a refused command.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    BadOperation = 0x02,
    BadParameter = 0x03,
    BadResource = 0x05,
    ResourceBusy = 0x06,
    LimitExceeded = 0x08,
    BadResourceState = 0x09,
    BadInputLength = 0x50,
}

/// Why a command was refused: a status for the kernel and a reason for the log.
#[derive(Debug)]
pub struct Refusal {
    pub status: Status,
    pub reason: String,
}

impl Status {
    pub fn because(self, reason: impl Into<String>) -> Refusal {
        Refusal {
            status: self,
            reason: reason.into(),
        }
    }
}

impl From<CommandError> for Refusal {
    fn from(error: CommandError) -> Self {
        let status = match error {
            CommandError::BadParameter(_) | CommandError::Unsupported(_) => Status::BadParameter,
            CommandError::NoSuchObject(_) => Status::BadResource,
            CommandError::Busy(_) => Status::ResourceBusy,
            CommandError::BadState => Status::BadResourceState,
            CommandError::LimitExceeded(_) => Status::LimitExceeded,
        };
        status.because(error.to_string())
    }
}

/// Refuses a command that asks for a feature which the card lacks.
pub fn refuse_if(asked: bool, feature: &str) -> Result<(), Refusal> {
    if asked {
        Err(unimplemented(feature))
    } else {
        Ok(())
    }
}

pub fn unimplemented(feature: impl std::fmt::Display) -> Refusal {
    Status::BadParameter.because(format!("the card does not implement {feature}"))
}

pub fn no_such(kind: &str, number: u32) -> Refusal {
    Status::BadResource.because(format!("there is no {kind} {number:#x}"))
}

/// A command as the kernel wrote it.
pub struct Command {
    header: CommandIn,
    bytes: Vec<u8>,
}

impl Command {
    /// Short commands are padded, as they are in their slot.
    pub fn new(mut bytes: Vec<u8>) -> Self {
        bytes.resize(bytes.len().max(CommandIn::SIZE), 0);
        let header = CommandIn::parse(&bytes).unwrap_or_else(CommandIn::zeroed);
        Self { header, bytes }
    }

    pub fn opcode(&self) -> Result<Opcode, Refusal> {
        let code = self.header.get(CommandIn::OPCODE);
        refuse_if(self.header.get(CommandIn::USER) != 0, "user contexts")?;
        Opcode::from_code(code).ok_or_else(|| {
            Status::BadOperation.because(format!("the card does not implement command {code:#x}"))
        })
    }

    pub fn modifier(&self) -> u16 {
        self.header.get(CommandIn::MODIFIER)
    }

    /// The object that the command acts on.
    pub fn number<T: From<u32>>(&self) -> T {
        self.header.get(CommandIn::NUMBER).into()
    }

    pub fn parse<L: Layout>(&self) -> Result<L, Refusal> {
        L::parse(&self.bytes).ok_or_else(|| {
            Status::BadInputLength.because(format!("{} bytes, not {}", self.bytes.len(), L::SIZE))
        })
    }

    /// The bytes that follow the fixed part `L`.
    pub fn tail<L: Layout>(&self) -> &[u8] {
        self.bytes.get(L::SIZE..).unwrap_or_default()
    }

    /// The list of `Item`s that follows the fixed part `L`.
    pub fn list<L: Layout, Item: Layout>(&self) -> impl Iterator<Item = Item> {
        list(self.tail::<L>())
    }
}

/// What firmware writes back. The rest of the kernel's buffer is filled with zeros.
#[derive(Debug, Default)]
pub struct Answer(pub Vec<u8>);

pub type Outcome = Result<Answer, Refusal>;

impl Answer {
    pub fn done() -> Outcome {
        Ok(Self::default())
    }

    /// The answer to a command that the card either carried out or refused.
    pub fn after(result: Result<(), CommandError>) -> Outcome {
        result?;
        Self::done()
    }

    pub fn created(number: impl Into<u32>) -> Outcome {
        Self::of(&CommandOut::zeroed().with(CommandOut::NUMBER, number.into()))
    }

    /// A structure that includes the answer's header, of which only the status is overwritten.
    pub fn of(output: &impl Layout) -> Outcome {
        let mut bytes = output.bytes().to_vec();
        bytes[CommandOut::STATUS.byte()] = 0;
        Ok(Self(bytes))
    }

    /// A structure that follows the answer's header.
    pub fn after_header(body: &impl Layout) -> Outcome {
        Ok(Self([CommandOut::zeroed().bytes(), body.bytes()].concat()))
    }

    pub fn refused(status: Status) -> Self {
        Self(
            CommandOut::zeroed()
                .with(CommandOut::STATUS, status as u8)
                .bytes()
                .to_vec(),
        )
    }
}
