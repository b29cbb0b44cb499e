//! Why a command was refused.

/// A refused command. The cases follow the firmware's status codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CommandError {
    /// The named field is out of range or contradicts another.
    #[error("bad parameter: {0}")]
    BadParameter(&'static str),
    /// No object of the named kind has that number on this card.
    #[error("no such {0}")]
    NoSuchObject(&'static str),
    /// Another object still refers to this one.
    #[error("the {0} is still in use")]
    Busy(&'static str),
    /// The queue cannot make that transition from its present state.
    #[error("the queue's state does not allow this")]
    BadState,
    /// The card holds as many objects of the named kind as it can.
    #[error("no room for another {0}")]
    LimitExceeded(&'static str),
    /// The card's profile lacks the named capability.
    #[error("this card does not support {0}")]
    Unsupported(&'static str),
}

pub(super) type Result<T> = std::result::Result<T, CommandError>;

/// Refuses a command, naming `field`, unless `valid` holds.
pub(super) fn require(valid: bool, field: &'static str) -> Result<()> {
    if valid {
        Ok(())
    } else {
        Err(CommandError::BadParameter(field))
    }
}
