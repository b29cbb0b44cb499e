//! A plain matcher, and the check that it allows what an endpoint did.
//!
//! A test cannot see when each message arrived. So it works out the latest arrivals that could explain
//! the outcome, and plays them to the plain matcher, which alone gives the verdict.

use std::collections::HashMap;

use anyhow::ensure;

#[derive(Clone, Copy, Debug)]
pub struct Pattern {
    pub tag: u64,
    pub mask: u64,
    pub from: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Message {
    pub from: usize,
    pub tag: u64,
    pub len: usize,
}

impl Pattern {
    pub fn any_sender(tag: u64, mask: u64) -> Self {
        let from = None;
        Self { tag, mask, from }
    }

    fn takes(self, message: Message) -> bool {
        (self.tag ^ message.tag) & self.mask == 0 && self.from.is_none_or(|it| it == message.from)
    }
}

/// Something that the test did or saw at one endpoint. Numbers index the history's lists.
#[derive(Clone, Copy, Debug)]
pub enum Step {
    Sent(usize),
    Posted(usize),
    CancelAsked(usize),
    Probed(Pattern, Option<Message>),
    Completed(usize),
}

/// All that concerns one receiving endpoint. Every message ends up taken.
#[derive(Default, Debug)]
pub struct History {
    pub steps: Vec<Step>,
    pub messages: Vec<Message>,
    pub receives: Vec<Pattern>,
    /// The message that each receive completed with.
    pub took: Vec<Option<usize>>,
    /// The receive that each message completed.
    pub taken_by: Vec<Option<usize>>,
}

/// MPI's rules, on two lists.
struct Matcher<'a> {
    history: &'a History,
    pending: Vec<usize>,
    waiting: Vec<usize>,
    took: Vec<Option<usize>>,
    /// Each sender's last arrival.
    latest: HashMap<usize, usize>,
}

impl Matcher<'_> {
    fn earliest_waiting(&self, pattern: Pattern) -> Option<usize> {
        (self.waiting.iter()).position(|&message| pattern.takes(self.history.messages[message]))
    }

    fn post(&mut self, receive: usize) {
        match self.earliest_waiting(self.history.receives[receive]) {
            Some(at) => self.took[receive] = Some(self.waiting.remove(at)),
            None => self.pending.push(receive),
        }
    }

    fn arrive(&mut self, message: usize) -> anyhow::Result<()> {
        let History {
            messages, receives, ..
        } = self.history;
        let previous = self.latest.insert(messages[message].from, message);
        ensure!(
            previous < Some(message),
            "message {message} was overtaken by {previous:?}"
        );
        match (self.pending.iter()).position(|&receive| receives[receive].takes(messages[message]))
        {
            Some(at) => self.took[self.pending.remove(at)] = Some(message),
            None => self.waiting.push(message),
        }
        Ok(())
    }
}

/// Plays each message's arrival after those that must precede it.
struct Schedule {
    after: Vec<Vec<usize>>,
    arrived: Vec<bool>,
    sent: usize,
}

impl Schedule {
    fn bring(&mut self, message: usize, matcher: &mut Matcher) -> anyhow::Result<()> {
        if std::mem::replace(&mut self.arrived[message], true) {
            return Ok(());
        }
        for earlier in std::mem::take(&mut self.after[message]) {
            self.bring(earlier, matcher)?;
        }
        ensure!(
            message < self.sent,
            "message {message} had to arrive before it was sent"
        );
        matcher.arrive(message)
    }
}

impl History {
    /// The messages that `pattern` takes and that none of the first `posted` receives took.
    fn left_for(&self, pattern: Pattern, posted: usize) -> impl Iterator<Item = usize> {
        (0..self.messages.len()).filter(move |&message| {
            pattern.takes(self.messages[message]) && self.taken_by[message] >= Some(posted)
        })
    }

    /// What a receive or probe found, and the messages that it must therefore have come before.
    fn choice(&self, step: Step, posted: usize) -> Option<(usize, impl Iterator<Item = usize>)> {
        let (pattern, found) = match step {
            Step::Posted(receive) => (self.receives[receive], self.took[receive]?),
            Step::Probed(pattern, Some(seen)) => {
                let mut left = self.left_for(pattern, posted);
                (pattern, left.find(|&it| self.messages[it] == seen)?)
            }
            _ => return None,
        };
        Some((found, self.left_for(pattern, posted)))
    }

    fn schedule(&self) -> Schedule {
        let predecessor = |(at, message): (usize, &Message)| {
            Vec::from_iter((self.messages[..at].iter()).rposition(|it| it.from == message.from))
        };
        let mut after: Vec<_> = self.messages.iter().enumerate().map(predecessor).collect();
        let mut posted = 0;
        for &step in &self.steps {
            if let Some((found, others)) = self.choice(step, posted) {
                others.for_each(|other| after[other].push(found));
            }
            posted += usize::from(matches!(step, Step::Posted(_)));
        }
        Schedule {
            arrived: vec![false; after.len()],
            after,
            sent: 0,
        }
    }

    pub fn check(&self) -> anyhow::Result<()> {
        let (mut schedule, mut posted) = (self.schedule(), 0);
        let matcher = &mut Matcher {
            history: self,
            pending: Vec::new(),
            waiting: Vec::new(),
            took: vec![None; self.receives.len()],
            latest: HashMap::new(),
        };
        for &step in &self.steps {
            match step {
                Step::Sent(message) => schedule.sent = message + 1,
                Step::Posted(receive) => {
                    matcher.post(receive);
                    posted += 1;
                }
                Step::CancelAsked(receive) if self.took[receive].is_none() => {
                    matcher.pending.retain(|&other| other != receive);
                }
                // The message won the race.
                Step::CancelAsked(_) => {}
                Step::Probed(pattern, seen) => {
                    if let Some((found, _)) = self.choice(step, posted) {
                        schedule.bring(found, matcher)?;
                    }
                    let at = matcher.earliest_waiting(pattern);
                    let allowed = at.map(|at| self.messages[matcher.waiting[at]]);
                    ensure!(seen == allowed, "a probe saw {seen:?}, not {allowed:?}");
                }
                Step::Completed(receive) => {
                    if let Some(message) = self.took[receive] {
                        schedule.bring(message, matcher)?;
                    }
                    let (took, allowed) = (self.took[receive], matcher.took[receive]);
                    ensure!(
                        took == allowed,
                        "receive {receive} took {took:?}, not {allowed:?}"
                    );
                    ensure!(
                        !matcher.pending.contains(&receive),
                        "receive {receive} ended unasked"
                    );
                }
            }
        }
        Ok(())
    }
}

#[test]
fn the_check_refuses_what_mpi_forbids() {
    use Step::*;
    let any = Pattern::any_sender(0, 0);
    let allows = |senders: [usize; 2], took: &[Option<usize>], steps: &[Step]| {
        let history = History {
            steps: steps.to_vec(),
            messages: senders
                .map(|from| Message {
                    from,
                    tag: 0,
                    len: 0,
                })
                .to_vec(),
            receives: vec![any; took.len()],
            took: took.to_vec(),
            taken_by: (0..2)
                .map(|message| took.iter().position(|&it| it == Some(message)))
                .collect(),
        };
        history.check().is_ok()
    };
    let (straight, crossed) = ([Some(0), Some(1)], [Some(1), Some(0)]);
    let together = [
        Sent(0),
        Sent(1),
        Posted(0),
        Posted(1),
        Completed(1),
        Completed(0),
    ];
    assert!(allows([0, 0], &straight, &together));
    assert!(allows([0, 1], &crossed, &together));
    assert!(
        !allows([0, 0], &crossed, &together),
        "one sender's messages crossed"
    );
    let apart = [
        Posted(0),
        Posted(1),
        Sent(0),
        Completed(1),
        Sent(1),
        Completed(0),
    ];
    assert!(
        !allows([0, 1], &crossed, &apart),
        "a message passed over a receive"
    );
    let late = [
        Sent(0),
        Sent(1),
        Posted(0),
        Posted(1),
        Completed(1),
        CancelAsked(0),
        Completed(0),
    ];
    assert!(
        !allows([0, 0], &[None, Some(0), Some(1)], &late),
        "a cancel undid a match"
    );
}
