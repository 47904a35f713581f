//! From a value to the bytes of a cell.
//!
//! A cell has numbers in little-endian order, in [`Scalar::width`] bytes. Text has its length before it, in four.

use chrono::{DateTime, NaiveDate, NaiveDateTime, NaiveTime};

use super::columns::Scalar;
use super::value::Value;
use crate::time::{Zone, read_micros};

/// The years 1 to 9999, which every reader can show.
const MICROS: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;

impl Scalar {
    /// `None` for text and bytes.
    pub(super) fn width(self) -> Option<usize> {
        match self {
            Self::Boolean => Some(1),
            Self::Integer { bits: ..=32 } | Self::Float | Self::Date => Some(4),
            Self::Integer { .. } | Self::Double | Self::Timestamp => Some(8),
            Self::Decimal { .. } => Some(16),
            Self::String | Self::Binary => None,
        }
    }

    /// `None` if the value does not fit. `zone` is that of a time that names none.
    #[inline]
    pub(super) fn put(self, value: Value, zone: Zone, out: &mut Vec<u8>) -> Option<()> {
        let mut put_bytes = |bytes: &[u8]| {
            out.extend_from_slice(&u32::try_from(bytes.len()).ok()?.to_le_bytes());
            out.extend_from_slice(bytes);
            Some(())
        };
        let text = match self {
            Self::Binary => return put_bytes(&value.bytes()?),
            Self::String => return put_bytes(value.text()?.as_bytes()),
            _ => value.text()?,
        };
        let text = text.trim();
        // A number that is too large for a float becomes infinite, which only a word may ask for.
        let is_word = || !text.contains(|letter: char| letter.is_ascii_digit());
        let number: i128 = match self {
            Self::Boolean => {
                ["false", "true", "0", "1"].iter().position(|word| word.eq_ignore_ascii_case(text))? as i128 % 2
            }
            Self::Integer { bits } => {
                let whole = text.parse::<i64>().ok().map(i128::from);
                let whole = whole.or_else(|| scaled(text, 0).filter(|own| own.is_exact).map(|own| own.units))?;
                Some(whole).filter(|whole| (-(1 << (bits - 1))..1 << (bits - 1)).contains(whole))?
            }
            Self::Float => text.parse::<f32>().ok().filter(|own| own.is_finite() || is_word())?.to_bits().into(),
            Self::Double => text.parse::<f64>().ok().filter(|own| own.is_finite() || is_word())?.to_bits().into(),
            Self::Decimal { precision, scale } => {
                Some(scaled(text, scale)?.units).filter(|units| units.unsigned_abs() < 10u128.pow(precision.into()))?
            }
            Self::Date => days(text, zone)?.into(),
            Self::Timestamp => micros(text, zone)?.into(),
            Self::String | Self::Binary => return None,
        };
        out.extend_from_slice(&number.to_le_bytes()[..self.width()?]);
        Some(())
    }

    /// What a value must be, for a message.
    pub(super) fn demand(self) -> String {
        match self {
            Self::Boolean => "true or false".to_owned(),
            Self::Integer { bits } => format!("a whole number of {bits} bits"),
            Self::Float | Self::Double => "a number within its range".to_owned(),
            Self::Decimal { precision, scale } => {
                format!("a number with at most {} digits before the point", precision - scale)
            }
            Self::String => "UTF-8".to_owned(),
            Self::Binary => "Base64".to_owned(),
            Self::Date => "a date such as 2024-03-05".to_owned(),
            Self::Timestamp => "a time such as 2024-03-05T07:08:09Z, in the years 1 to 9999".to_owned(),
        }
    }
}

pub(super) struct Scaled {
    pub units: i128,
    pub is_exact: bool,
}

/// The number in units of the last of `scale` decimal places. As in Hive, half a unit is rounded away from zero.
pub(super) fn scaled(text: &str, scale: u8) -> Option<Scaled> {
    let (mantissa, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
    let unsigned = mantissa.strip_prefix(['-', '+']).unwrap_or(mantissa);
    let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
    let kept = whole.len() as i64 + i64::from(exponent.parse::<i32>().ok()?) + i64::from(scale);
    let (mut units, mut is_exact, mut count) = (0i128, true, 0);
    for letter in whole.chars().chain(fraction.chars()) {
        let digit = i128::from(letter.to_digit(10)?);
        if count < kept {
            units = units.checked_mul(10)?.checked_add(digit)?;
        } else {
            units = units.checked_add((count == kept && digit >= 5).into())?;
            is_exact &= digit == 0;
        }
        count += 1;
    }
    if units != 0 && kept > count {
        units = units.checked_mul(10i128.checked_pow((kept - count).try_into().ok()?)?)?;
    }
    (count > 0).then_some(Scaled { units: if text.starts_with('-') { -units } else { units }, is_exact })
}

pub(super) fn plain_date(text: &str) -> Option<NaiveDate> {
    let has_whole_year = text.len() <= 10 && text.bytes().take_while(u8::is_ascii_digit).count() == 4;
    has_whole_year.then(|| text.parse().ok().or_else(|| NaiveDate::parse_from_str(text, "%Y/%m/%d").ok()))?
}

/// As seconds or milliseconds, these digits would be in 1970 or after 2500, which nobody means.
fn compact_time(text: &str) -> Option<NaiveDateTime> {
    match text.len() {
        _ if !text.starts_with(['1', '2']) || !text.bytes().all(|byte| byte.is_ascii_digit()) => None,
        8 => NaiveDate::parse_from_str(text, "%Y%m%d").ok().map(|date| date.and_time(NaiveTime::MIN)),
        14 => NaiveDateTime::parse_from_str(text, "%Y%m%d%H%M%S").ok(),
        _ => None,
    }
}

/// A date alone is its midnight.
pub(super) fn micros(text: &str, zone: Zone) -> Option<i64> {
    let local = plain_date(text).map(|date| date.and_time(NaiveTime::MIN)).or_else(|| compact_time(text));
    local
        .map(|time| zone.instants(time).first * 1000)
        .or_else(|| read_micros(text, zone))
        .filter(|micros| MICROS.contains(micros))
}

/// A time gives its date in `zone`.
fn days(text: &str, zone: Zone) -> Option<i64> {
    let date = match plain_date(text) {
        Some(date) => date,
        // As seconds, such a number would be in the early 1970s, which nobody means.
        None if text.len() <= 8 => NaiveDate::parse_from_str(text, "%Y%m%d").ok().filter(|_| text.len() == 8)?,
        None => zone.at(micros(text, zone)?.div_euclid(1000))?.date_naive(),
    };
    Some((date - DateTime::UNIX_EPOCH.date_naive()).num_days()).filter(|days| MICROS.contains(&(days * 86_400_000_000)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn digits_that_spell_a_date_are_one() {
        for (digits, time) in [
            ("20240305", "2024-03-05T00:00:00Z"),
            ("20240305070809", "2024-03-05T07:08:09Z"),
            ("1709622489", "2024-03-05T07:08:09Z"),
        ] {
            assert_eq!(
                (micros(digits, Zone::UTC), days(digits, Zone::UTC)),
                (Some(crate::testing::ms(time) * 1000), Some(19_787))
            );
        }
    }
}
