//! How far in time a channel's events have reached their collectors, whose markers wait for that.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::journal::Channel;

/// How many moments a channel with a backlog remembers.
const MOMENTS: usize = 1024;

/// The state of the sources that feed the channel.
#[derive(Clone, Copy, Default)]
pub struct Upstream {
    /// How long ago the sources had taken all that there was.
    pub behind: Duration,
    /// One of the sources listens, and its senders may tell nothing of their progress.
    pub is_relay: bool,
    /// The sources have gone for good.
    pub has_ended: bool,
}

pub struct Progress {
    channel: Arc<Channel>,
    look_upstream: Box<dyn Fn() -> Upstream + Send + Sync>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    delivered_until_ms: Option<i64>,
    moments: VecDeque<Moment>,
}

/// All that the sources had at this time is in the journal below this number.
struct Moment {
    time_ms: i64,
    end: u64,
}

impl Progress {
    pub fn new(channel: Arc<Channel>, look_upstream: impl Fn() -> Upstream + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { channel, look_upstream: Box::new(look_upstream), state: Mutex::default() })
    }

    pub fn upstream(&self) -> Upstream {
        (self.look_upstream)()
    }

    /// Collectors have all that the sources had up to this time. `None` until the sources have caught up once.
    pub fn delivered_until_ms(&self) -> Option<i64> {
        // The clock is read first and the journal's end last, so that the moment is on the safe side.
        let now_ms = self.channel.env.now_ms();
        let behind_ms = i64::try_from(self.upstream().behind.as_millis()).ok();
        let end = self.channel.end();

        let mut state = self.state.lock();
        if let Some(behind_ms) = behind_ms {
            state.moments.pop_back_if(|last| last.end == end);
            state.moments.push_back(Moment { time_ms: now_ms - behind_ms, end });
        }
        if state.moments.len() > MOMENTS {
            let mut keeps = false;
            state.moments.retain(|_| {
                keeps = !keeps;
                keeps
            });
        }
        while let Some(moment) = state.moments.pop_front_if(|first| self.channel.is_delivered_below(first.end)) {
            state.delivered_until_ms = Some(moment.time_ms);
        }
        state.delivered_until_ms
    }
}
