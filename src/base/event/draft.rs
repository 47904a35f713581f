//! An event taken apart, for interceptors to change.

use std::borrow::Cow;

use super::Event;
use super::java_order::{Header, JavaMap};

/// Finding a repeated name takes a pass over the headers, so their number needs a bound.
const MAX_HEADERS: usize = 1000;

#[derive(Debug, thiserror::Error)]
#[error("the event has {0} headers, and the limit is {MAX_HEADERS}")]
pub struct TooManyHeaders(usize);

/// Meant to be loaded with one event after another, so that its storage is reused.
#[derive(Default)]
pub struct Draft<'a> {
    pub headers: Vec<Header<'a>>,
    pub body: Cow<'a, [u8]>,
    /// The most headers that the event has held.
    peak: usize,
}

impl<'a> Draft<'a> {
    /// Orders freshly received headers, and returns the map that Flume's interceptors would go on to change.
    pub fn order_as_received(&mut self) -> JavaMap {
        let count = self.headers.len();
        self.order_as(JavaMap(count.next_power_of_two()));
        self.order_as(JavaMap::DEFAULT);
        let copy = if count == 0 { JavaMap::DEFAULT } else { JavaMap((count * 4 / 3 + 1).next_power_of_two()) };
        self.order_as(copy);
        copy
    }

    pub fn load(&mut self, event: Event<'a>) -> Result<(), TooManyHeaders> {
        self.headers.clear();
        self.peak = 0;
        self.body = Cow::Borrowed(event.body);
        let mut count = 0;
        event.each_header(|key, value| {
            count += 1;
            if count <= MAX_HEADERS {
                self.set(key, value);
            }
        });
        if count > MAX_HEADERS {
            return Err(TooManyHeaders(count));
        }
        Ok(())
    }

    #[inline]
    pub fn get(&self, name: &[u8]) -> Option<&[u8]> {
        self.headers.iter().find(|(key, _)| **key == *name).map(|(_, value)| &**value)
    }

    #[inline]
    pub fn set(&mut self, name: &'a [u8], value: impl Into<Cow<'a, [u8]>>) {
        match self.headers.iter_mut().find(|(key, _)| **key == *name) {
            Some((_, old)) => *old = value.into(),
            None => self.headers.push((Cow::Borrowed(name), value.into())),
        }
        self.peak = self.peak.max(self.headers.len());
    }

    /// Adds a header whose name the event does not have yet.
    pub fn add(&mut self, name: Vec<u8>, value: Vec<u8>) -> Result<(), TooManyHeaders> {
        self.headers.push((name.into(), value.into()));
        self.peak = self.peak.max(self.headers.len());
        if self.headers.len() > MAX_HEADERS { Err(TooManyHeaders(self.headers.len())) } else { Ok(()) }
    }

    /// Puts the headers in the order in which `map` would list them by now.
    pub fn order_as(&mut self, map: JavaMap) {
        map.grown_to(self.peak).sort(&mut self.headers);
    }

    /// Replaces bytes that are not UTF-8, as Java does when it decodes a header.
    pub fn repair_text(&mut self) {
        for text in self.headers.iter_mut().flat_map(|(key, value)| [key, value]) {
            if let Cow::Owned(repaired) = String::from_utf8_lossy(text) {
                *text = Cow::Owned(repaired.into_bytes());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn headers_come_out_as_from_flumes_channels() {
        let names = |draft: &Draft| draft.headers.iter().map(|(key, _)| &**key).collect::<Vec<_>>().join(&b' ');
        let mut draft = Draft::default();
        for name in ["timestamp", "host", "type", "id", "file"] {
            draft.set(name.as_bytes(), &b""[..]);
        }
        draft.order_as_received();
        assert_eq!(names(&draft), b"host file id type timestamp");
        draft.order_as(JavaMap::DEFAULT);
        assert_eq!(names(&draft), b"file host id type timestamp");
    }
}
