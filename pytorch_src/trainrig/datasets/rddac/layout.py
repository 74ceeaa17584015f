"""Facts about the published data set."""

LOAD_CELLS = ("load_cell_1", "load_cell_2", "load_cell_3", "load_cell_4")
FORCES = (*LOAD_CELLS, "total_force")
STROKE_MM = 30.0

TABLES = {
    "force/data": {
        "time": "s",
        **dict.fromkeys(LOAD_CELLS, "kN"),
        "punch_temp": "degC",
        "punch_pos": "mm",
        "total_force": "kN",
    },
    "sheet_thickness/data": {"sensor_position": "mm", "sheet_thickness": "um"},
    "oil_thickness/data": {"sensor_position": "mm", "oil_value": "g/m^2"},
}
"""The unit of each channel, by HDF5 path."""

SCANS = [f"pointcloud/{op}/{name}" for op in ("op10", "op20") for name in ("z", "luminescence")]
SCAN_HEIGHT, SCAN_WIDTH = 2000, 3200

PATHS = {path.replace("/", "_"): path for path in (*TABLES, *SCANS)}
"""The HDF5 path of each published field."""

VIEWS = {
    "force-curve": ["force_data"],
    "sheet-thickness": ["sheet_thickness_data"],
    "oil-thickness": ["oil_thickness_data"],
    "thickness": ["sheet_thickness_data", "oil_thickness_data"],
    "pointcloud-op10": ["pointcloud_op10_z", "pointcloud_op10_luminescence"],
    "pointcloud-op20": ["pointcloud_op20_z", "pointcloud_op20_luminescence"],
}

COLUMN_UNITS = {"blankholder_force": "kN", "mean_punch_temp": "degC"}
LOWER_CASE_COLUMNS = ("geometry", "oil_type", "split")
FLAG_OF_GROUP = {"oil_thickness": "has_oil", "pointcloud": "has_pointcloud"}
"""The column that is false where a file lacks an HDF5 group."""

FIRST_CONVEX_ID = 4500
SAMPLE_IDS = (0, 500, 1002, *range(1500, 9000, 500))
