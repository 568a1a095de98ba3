//! Numbers as people write them.

/// A file's conventions for numbers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NumberFormat {
    /// The decimal mark is known. If `grouped`, the other mark may separate thousands.
    Known { decimal: u8, grouped: bool },
    /// Nothing showed which mark is meant. Either is taken, except where it could be a separator.
    Open,
}

impl Default for NumberFormat {
    fn default() -> Self {
        Self::Known { decimal: b'.', grouped: false }
    }
}

impl NumberFormat {
    /// Works out the conventions from some `cells`. Semicolons are what decimal commas force on a file.
    pub fn detect<'a>(cells: impl Iterator<Item = &'a [u8]>, semicolons: bool) -> Self {
        let (mut points, mut commas, mut doubtful_points) = (0, 0, 0);
        for cell in cells {
            let read = |decimal| Self::Known { decimal, grouped: true }.parse(cell);
            match (read(b'.'), read(b',')) {
                (Some(_), None) => points += 1,
                (None, Some(_)) => commas += 1,
                (Some(one), Some(other)) if one < other && cell.contains(&b'.') => doubtful_points += 1,
                _ => {}
            }
        }
        if commas > points && (semicolons || points + doubtful_points == 0) {
            Self::Known { decimal: b',', grouped: points == 0 }
        } else if points == 0 && semicolons {
            Self::Open
        } else {
            Self::Known { decimal: b'.', grouped: points > 0 && commas == 0 }
        }
    }

    /// The finite number that `cell` spells.
    #[inline]
    pub fn parse(self, cell: &[u8]) -> Option<f64> {
        if let Some(value) = self.parse_short(cell) {
            return Some(value);
        }
        if let Self::Known { decimal: b'.', .. } = self
            && let Ok(value) = fast_float2::parse::<f64, _>(cell)
        {
            return value.is_finite().then_some(value);
        }
        self.parse_decorated(cell)
    }

    /// Up to 15 digits, with an optional minus and decimal mark: most cells of most files.
    ///
    /// The digits and the power of ten are both exact in a double, so their quotient is correctly rounded.
    #[inline(always)]
    pub fn parse_short(self, cell: &[u8]) -> Option<f64> {
        const POWERS: [f64; 16] =
            [1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15];
        let Self::Known { decimal, .. } = self else { return None };
        // Signs come at random, and a branch on them would be mispredicted half of the time.
        let is_negative = *cell.first()? == b'-';
        let text = &cell[usize::from(is_negative)..];
        if text.len() >= POWERS.len() || !text.last()?.is_ascii_digit() {
            return None;
        }
        let (digits, places) = if (4..=8).contains(&text.len()) {
            in_one_word(text, decimal)?
        } else {
            one_by_one(text, decimal)?
        };
        Some(f64::from_bits((digits as f64 / POWERS[places]).to_bits() | u64::from(is_negative) << 63))
    }

    fn parse_decorated(self, cell: &[u8]) -> Option<f64> {
        let Self::Known { decimal, grouped } = self else {
            let read = |decimal| Self::Known { decimal, grouped: true }.parse(cell);
            return match (read(b'.'), read(b',')) {
                (Some(one), Some(other)) => (one == other).then_some(one),
                (one, other) => one.or(other),
            };
        };
        let text = str::from_utf8(cell).ok()?;
        let (sign, text) = text.strip_prefix(['-', '\u{2212}']).map_or((1.0, text), |rest| (-1.0, rest));
        let text = if sign > 0.0 { text.strip_prefix('+').unwrap_or(text) } else { text };
        if !text.starts_with(|first: char| first.is_ascii_digit() || first == char::from(decimal)) {
            return None;
        }
        let (whole, fraction) = text.split_once(char::from(decimal)).unwrap_or((text, ""));
        let other_mark = if decimal == b'.' { ',' } else { '.' };
        let separates = |c: char| {
            matches!(c, ' ' | '\'' | '\u{2019}' | '\u{a0}' | '\u{202f}') || (grouped && c == other_mark)
        };
        if whole.contains(separates) {
            let mut groups = whole.split(separates);
            let first = groups.next()?;
            let digits = |group: &str| group.len() == 3 && group.bytes().all(|byte| byte.is_ascii_digit());
            if first.len() > 3 || first.starts_with('0') || !groups.all(digits) {
                return None;
            }
        }
        let mut plain = whole.replace(separates, "");
        if plain.contains('.') {
            return None;
        }
        if !fraction.is_empty() {
            plain = format!("{plain}.{fraction}");
        }
        fast_float2::parse::<f64, _>(plain).ok().filter(|value| value.is_finite()).map(|value| sign * value)
    }
}

/// The digits of `text` as a whole number, and how many of them follow the decimal mark.
#[inline(always)]
fn one_by_one(text: &[u8], decimal: u8) -> Option<(i64, usize)> {
    let (mut digits, mut places) = (0, 0);
    for (at, &byte) in text.iter().enumerate() {
        match byte {
            b'0'..=b'9' => digits = digits * 10 + i64::from(byte - b'0'),
            _ if byte == decimal && places == 0 => places = text.len() - 1 - at,
            _ => return None,
        }
    }
    Some((digits, places))
}

/// The same for four to eight bytes, with no loop.
#[inline(always)]
fn in_one_word(text: &[u8], decimal: u8) -> Option<(i64, usize)> {
    const EACH: u64 = 0x0101_0101_0101_0101;
    // The last byte goes to the top of the word, and each digit becomes its value.
    let half = |bytes: &[u8; 4]| u64::from(u32::from_le_bytes(*bytes) ^ 0x3030_3030);
    let mut word = half(text.first_chunk()?) << (64 - 8 * text.len()) | half(text.last_chunk()?) << 32;
    // The lowest bit that is set here marks the first byte that is zero in `marks`.
    let marks = word ^ (EACH * u64::from(decimal ^ b'0'));
    let mark = (marks.wrapping_sub(EACH) & !marks & (EACH << 7)).trailing_zeros() as usize / 8;
    if mark < 7 {
        let before = (1 << (8 * mark)) - 1;
        word = (word & before) << 8 | word & !before << 8;
    }
    if (word | word.wrapping_add(EACH * 6)) & (EACH * 0xf0) != 0 {
        return None;
    }
    // Neighbours join into twos, then fours, then all eight.
    word = (word * 10 + (word >> 8)) & 0x00ff_00ff_00ff_00ff;
    word = (word * 100 + (word >> 16)) & 0x0000_ffff_0000_ffff;
    Some((((word * 10_000 + (word >> 32)) & 0xffff_ffff) as i64, 7usize.saturating_sub(mark)))
}

/// Whether `text` is a quantity or a date that could not be read: `$12`, `5 %`, `1,234`, `2024-01-31`.
///
/// To take such a column as categories would throw its meaning away.
pub fn resembles_quantity(text: &str) -> bool {
    let decoration = |c: char| " .,:/'()%+-$\u{20ac}\u{a3}\u{a5}\u{a0}\u{202f}\u{2212}".contains(c);
    let text =
        if text.len() > 10 && text.as_bytes()[10] == b'T' { text.get(..10).unwrap_or(text) } else { text };
    let is_range = text.matches('-').count() == 1 && !text.starts_with('-') && text.len() <= 5;
    !is_range
        && text.contains(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || decoration(c))
}
