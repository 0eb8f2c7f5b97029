//! Which steps may start, as others finish.

use std::collections::BTreeSet;

use crate::manifest::Step;

pub(crate) struct Order {
    /// For each step, how many it still waits for, and which wait for it.
    links: Vec<(usize, Vec<usize>)>,
    ready: BTreeSet<usize>,
}

impl Order {
    pub(crate) fn new(steps: &[Step]) -> Self {
        let mut links: Vec<_> = steps.iter().map(|step| (step.after.len(), Vec::new())).collect();
        for step in steps {
            for need in &step.after {
                links.get_mut(*need).into_iter().for_each(|(_, waiting)| waiting.push(step.place));
            }
        }
        Self { links, ready: steps.iter().filter(|step| step.after.is_empty()).map(|step| step.place).collect() }
    }

    /// Of those that are ready, the first as written.
    pub(crate) fn next_ready(&mut self) -> Option<usize> {
        self.ready.pop_first()
    }

    pub(crate) fn finish(&mut self, place: usize) {
        for waiter in self.links.get_mut(place).map(|(_, waiting)| std::mem::take(waiting)).unwrap_or_default() {
            if let Some((unmet, _)) = self.links.get_mut(waiter) {
                *unmet -= 1;
                self.ready.extend((*unmet == 0).then_some(waiter));
            }
        }
    }

    fn waits(&self, place: usize) -> bool {
        self.links.get(place).is_some_and(|(unmet, _)| *unmet > 0)
    }
}

/// The names along one cycle, with the first again at the end.
pub(crate) fn cycle_in(steps: &[Step]) -> Option<Vec<&str>> {
    let mut order = Order::new(steps);
    while let Some(place) = order.next_ready() {
        order.finish(place);
    }
    let (mut step, mut trail) = (steps.iter().find(|step| order.waits(step.place))?, Vec::new());
    while !trail.contains(&step.name.as_str()) {
        trail.push(&step.name);
        step = steps.get(*step.after.iter().find(|need| order.waits(**need))?)?;
    }
    Some(trail.into_iter().skip_while(|name| *name != step.name).chain([step.name.as_str()]).collect())
}
