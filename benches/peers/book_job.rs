//! The order-book example's workload, as a job that any peer can run.

use std::cell::RefCell;
use std::collections::BTreeMap;

use striped_peers::Job;

use crate::book::{Book, Message};

const UPDATE_COUNT: usize = 20_000;

#[derive(Default)]
pub struct BookJob {
    pair: String,
    message: Message,
}

impl Job for BookJob {
    fn run(&self) {
        thread_local!(static BOOKS: RefCell<BTreeMap<String, Book>> = RefCell::default());
        BOOKS.with_borrow_mut(|books| {
            if !books.contains_key(&self.pair) {
                books.insert(self.pair.clone(), Book::default());
            }
            let book = books.get_mut(&self.pair).expect("the book was inserted above");
            book.apply_message(&self.message);
            assert_eq!(book.checked_count, book.matched_count, "an update was lost or out of order");
        });
        crate::workload::count_completed_job();
    }
}

pub fn generate_jobs() -> Vec<BookJob> {
    let mut jobs = Vec::new();
    crate::simulation::generate_updates(UPDATE_COUNT, |update| {
        jobs.push(BookJob { pair: update.pair, message: update.message });
        Ok(())
    })
    .expect("the callback returns no error");
    jobs
}
