//! Turns a panic into one line of text.

use std::cell::{Cell, RefCell};
use std::panic::{self, AssertUnwindSafe};

thread_local! {
    static CATCHING: Cell<bool> = const { Cell::new(false) };
    static PLACE: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Runs `call`, and returns the message of its panic, if any.
pub fn catch<T>(call: impl FnOnce() -> T) -> Result<T, String> {
    let outer = CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(call));
    CATCHING.set(outer);
    result.map_err(|payload| {
        let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
        let text = without_backtrace(text.unwrap_or("no message"));
        PLACE.take().map_or(text.to_owned(), |place| format!("{text} ({place})"))
    })
}

/// tch panics with libtorch's whole C++ backtrace, inside an `unwrap`'s message.
fn without_backtrace(text: &str) -> &str {
    match text.split_once("Torch(\"") {
        Some((_, cause)) => cause.split("\\n").next().unwrap_or(cause).trim_end_matches("\")"),
        None => text,
    }
}

/// Keeps caught panics off standard error, unless a backtrace was asked for.
///
/// Only for a shared library, whose copy of the standard library, and so its hook, is its own.
pub fn silence_caught() {
    let print = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if CATCHING.get() {
            PLACE.set(info.location().map(|place| format!("{}:{}", place.file(), place.line())));
        }
        if !CATCHING.get() || std::env::var_os("RUST_BACKTRACE").is_some_and(|value| value != "0") {
            print(info);
        }
    }));
}
