//! Writes a log of Flume's file channel, with no code of the product.

use std::io::Write;
use std::path::Path;

fn field(tag: u8, bytes: &[u8]) -> Vec<u8> {
    [&[tag << 3 | 2, u8::try_from(bytes.len()).ok().filter(|len| *len < 128).unwrap()][..], bytes].concat()
}

/// Its puts are committed in hundreds. Each body must be shorter than 120 bytes.
pub fn write_log(dir: &Path, number: u32, bodies: impl Iterator<Item = String>) {
    std::fs::create_dir_all(dir).unwrap();
    std::fs::write(dir.join(format!("log-{number}.meta")), b"\x05\x0d\x03\0\0\0").unwrap();
    let mut file = std::io::BufWriter::new(std::fs::File::create(dir.join(format!("log-{number}"))).unwrap());
    let mut order = u64::from(number) << 32;
    let mut record = |kind: u32, message: &[u8]| {
        order += 1;
        let head = [&b"\x17\x0d"[..], &kind.to_le_bytes(), b"\x11", &1u64.to_le_bytes(), b"\x19", &order.to_le_bytes()]
            .concat();
        let payload = [&head[..], &[message.len() as u8], message, &[0]].concat();
        file.write_all(&[&[0x7f][..], &(payload.len() as u32).to_be_bytes(), &payload].concat()).unwrap();
    };
    let commit = b"\x0d\x01\0\0\0";
    for (index, body) in bodies.enumerate() {
        record(1, &field(1, &field(2, body.as_bytes())));
        if index % 100 == 99 {
            record(4, commit);
        }
    }
    record(4, commit);
}
