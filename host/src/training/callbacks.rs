//! Tells the callbacks of each event, and gathers what they ask for.

use sconce_plugin::{Callback, Event, Handle, Request, Result};

use crate::checkpoint::store::Retention;
use crate::session::assembly::Assembly;

/// What the callbacks have asked for since the host last acted.
#[derive(Default)]
pub struct Asked {
    pub save: bool,
    pub stop: Option<String>,
}

/// Only rank 0 has any.
#[derive(Default)]
pub struct Callbacks {
    /// Each with its section and its key.
    listed: Vec<(String, String, Handle<dyn Callback>)>,
    pub asked: Asked,
    pub retention: Retention,
}

impl Callbacks {
    pub fn new(assembly: &mut Assembly) -> Result<Self> {
        let mut listed = Vec::new();
        for section in assembly.resolved.config.tables_of("callbacks") {
            let callback = assembly.make(&section)?;
            listed.extend(assembly.parts.last().map(|part| (section, part.key.clone(), callback)));
        }
        Ok(Self { listed, asked: Asked::default(), retention: Retention::default() })
    }

    pub fn emit(&mut self, event: &Event<'_>, assembly: &Assembly) -> Result<()> {
        for (index, (section, key, callback)) in self.listed.iter().enumerate() {
            for request in callback.react(event).map_err(|error| assembly.blame(section, error))? {
                // Where several callbacks rank checkpoints, the first in the list says which is best.
                let is_outranked = self.retention.best.as_ref().is_some_and(|(holder, _)| {
                    self.listed[..index].iter().any(|(_, earlier, _)| earlier == holder)
                });
                self.asked.save |= matches!(request, Request::Save | Request::Keep | Request::MarkBest);
                match request {
                    Request::Keep => _ = self.retention.kept.insert((key.clone(), event.step)),
                    Request::MarkBest if !is_outranked => {
                        self.retention.best = Some((key.clone(), event.step))
                    }
                    Request::Delete(step) => _ = self.retention.kept.remove(&(key.clone(), step)),
                    Request::Stop(reason) => _ = self.asked.stop.get_or_insert(reason),
                    _ => {}
                }
            }
        }
        Ok(())
    }
}
