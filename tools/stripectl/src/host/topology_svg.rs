//! Draws a topology as SVG, with a frame for each node, an inner frame for each L3 group, and a column for each core.

use plotters::prelude::*;
use striped_executor::placement::{Cpu, Topology};

use super::topology::{CacheGroup, format_label, format_node_label, list_cache_groups, summarize_topology};
use crate::charts::{make_centred_font, make_font, render_svg};

const IMAGE_WIDTH: i32 = 1000;
const MARGIN: i32 = 16;
const PADDING: i32 = 8;
const TITLE_HEIGHT: i32 = 22;
const CELL_WIDTH: i32 = 38;
const CELL_HEIGHT: i32 = 20;
const COLUMN_WIDTH: i32 = CELL_WIDTH + 4;

const AVAILABLE_COLOUR: RGBColor = RGBColor(190, 220, 250);
const SLOW_COLOUR: RGBColor = RGBColor(255, 226, 160);
const ISOLATED_COLOUR: RGBColor = RGBColor(170, 228, 175);
const DISALLOWED_COLOUR: RGBColor = RGBColor(222, 222, 222);
const NODE_COLOUR: RGBColor = RGBColor(243, 245, 248);
const OUTLINE_COLOUR: RGBColor = RGBColor(140, 146, 156);
const LEGEND: [(&str, RGBColor); 4] = [
    ("available", AVAILABLE_COLOUR),
    ("slow core", SLOW_COLOUR),
    ("isolated", ISOLATED_COLOUR),
    ("not allowed", DISALLOWED_COLOUR),
];

fn select_colour(cpu: &Cpu) -> RGBColor {
    if cpu.isolated && cpu.permitted {
        ISOLATED_COLOUR
    } else if !cpu.allowed {
        DISALLOWED_COLOUR
    } else if cpu.slow {
        SLOW_COLOUR
    } else {
        AVAILABLE_COLOUR
    }
}

type Point = (i32, i32);

enum Shape {
    Frame { top_left: Point, bottom_right: Point, colour: RGBColor, title: String },
    Cell { top_left: Point, colour: RGBColor, label: String },
}

/// Appends the shapes of `group` to `shapes`, with their top left corner at `(left, top)`. Returns `(width, height)`.
fn lay_out_group(group: &CacheGroup<'_>, (left, top): Point, shapes: &mut Vec<Shape>) -> (i32, i32) {
    let core_count = group.cores.len() as i32;
    let column_count = core_count.min((IMAGE_WIDTH - 2 * MARGIN - 4 * PADDING) / COLUMN_WIDTH);
    let row_count = (core_count + column_count - 1) / column_count;
    let row_height = group.cores.iter().map(Vec::len).max().unwrap_or(1) as i32 * CELL_HEIGHT + 6;
    let width = (column_count * COLUMN_WIDTH + 2 * PADDING - 4).max(96);
    let height = TITLE_HEIGHT + row_count * row_height + 2;
    shapes.push(Shape::Frame {
        top_left: (left, top),
        bottom_right: (left + width, top + height),
        colour: WHITE,
        title: format_label("L3", group.l3),
    });
    for (core_index, core_cpus) in (0..).zip(&group.cores) {
        let core_left = left + PADDING + core_index % column_count * COLUMN_WIDTH;
        let core_top = top + TITLE_HEIGHT + core_index / column_count * row_height;
        for (sibling_index, cpu) in (0..).zip(core_cpus) {
            shapes.push(Shape::Cell {
                top_left: (core_left, core_top + sibling_index * CELL_HEIGHT),
                colour: select_colour(cpu),
                label: format!("{}{}", cpu.id, if cpu.tickless { "*" } else { "" }),
            });
        }
    }
    (width, height)
}

/// Returns the shapes of `topology` in drawing order, and the height of the image.
fn lay_out_topology(topology: &Topology) -> (Vec<Shape>, i32) {
    let mut shapes = Vec::new();
    let mut node_top = 70;
    let groups = list_cache_groups(topology);
    for node_groups in groups.chunk_by(|left, right| left.package == right.package && left.node == right.node) {
        let mut group_shapes = Vec::new();
        let mut left = MARGIN + PADDING;
        let mut top = node_top + TITLE_HEIGHT + 2;
        let mut bottom = 0;
        for group in node_groups {
            // The first layout only measures the group, to decide whether it wraps to a new row.
            let (width, height) = lay_out_group(group, (left, top), &mut Vec::new());
            if left + width > IMAGE_WIDTH - MARGIN - PADDING {
                left = MARGIN + PADDING;
                top = top.max(bottom + PADDING);
            }
            lay_out_group(group, (left, top), &mut group_shapes);
            bottom = bottom.max(top + height);
            left += width + PADDING;
        }
        let CacheGroup { package, node, .. } = node_groups[0];
        shapes.push(Shape::Frame {
            top_left: (MARGIN, node_top),
            bottom_right: (IMAGE_WIDTH - MARGIN, bottom + PADDING),
            colour: NODE_COLOUR,
            title: format!("{}, {}", format_label("package", package), format_node_label(topology, node)),
        });
        shapes.append(&mut group_shapes);
        node_top = bottom + 2 * PADDING;
    }
    (shapes, node_top + PADDING)
}

pub fn draw_topology(topology: &Topology) -> anyhow::Result<String> {
    let (shapes, image_height) = lay_out_topology(topology);
    render_svg((IMAGE_WIDTH as u32, image_height as u32), |canvas| {
        let draw_rectangle = |top_left: Point, bottom_right: Point, colour: RGBColor| {
            canvas.draw(&Rectangle::new([top_left, bottom_right], colour.filled()))?;
            canvas.draw(&Rectangle::new([top_left, bottom_right], OUTLINE_COLOUR))
        };
        canvas.draw_text(&summarize_topology(topology), &make_font(22), (MARGIN, 14))?;
        for (left, (name, colour)) in (MARGIN..).step_by(120).zip(LEGEND) {
            draw_rectangle((left, 44), (left + 14, 58), colour)?;
            canvas.draw_text(name, &make_font(16), (left + 20, 45))?;
        }
        let caption = "* tickless. A column is a core, and its cells are SMT siblings.";
        canvas.draw_text(caption, &make_font(16), (MARGIN + 490, 45))?;
        for shape in shapes {
            match shape {
                Shape::Frame { top_left: (left, top), bottom_right, colour, title } => {
                    draw_rectangle((left, top), bottom_right, colour)?;
                    canvas.draw_text(&title, &make_font(16), (left + PADDING, top + 6))?;
                }
                Shape::Cell { top_left: (left, top), colour, label } => {
                    draw_rectangle((left, top), (left + CELL_WIDTH, top + CELL_HEIGHT), colour)?;
                    let centre = (left + CELL_WIDTH / 2, top + CELL_HEIGHT / 2 + 1);
                    canvas.draw_text(&label, &make_centred_font(15), centre)?;
                }
            }
        }
        Ok(())
    })
}
