//! Slow work on a thread of its own, whose result the agent's loop picks up.

use std::io;

use futures::channel::oneshot;

pub struct Job<T>(oneshot::Receiver<T>);

impl<T: Send + 'static> Job<T> {
    pub fn start(thread_name: &str, work: impl FnOnce() -> T + Send + 'static) -> io::Result<Self> {
        let (sender, result) = oneshot::channel();
        std::thread::Builder::new()
            .name(thread_name.into())
            .spawn(move || drop(sender.send(work())))?;
        Ok(Self(result))
    }

    /// It may be cancelled and called again, but not once it has returned.
    pub async fn result(&mut self) -> T {
        (&mut self.0).await.expect("the job's thread has panicked")
    }
}
