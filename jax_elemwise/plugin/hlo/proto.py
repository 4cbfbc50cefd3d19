"""The part of XLA's HLO protos that the pass reads or edits.

JAX ships no Python classes for them. Protobuf keeps the fields that are not declared here, so a
module that is parsed and written back loses nothing.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message = Any

# Each field is "number name type", with `*` before the type if it repeats.
_SCHEMA = {
    "Module": "1 name string, 3 computations *Computation, 4 host_program_shape ProgramShape,"
    " 6 entry_computation_id int64, 7 schedule Schedule, 8 input_output_alias Donations,"
    " 17 stack_frame_index bytes, 22 payloads *bytes",
    "ProgramShape": "1 parameters *Shape, 2 result Shape",
    "Schedule": "1 sequences *ScheduleEntry",
    "ScheduleEntry": "1 key int64, 2 value Sequence",
    "Sequence": "1 instruction_ids *int64",
    "Donations": "1 entries *Donation",
    "Donation": "1 output_shape_index *int64, 2 parameter_number int64,"
    " 3 parameter_shape_index *int64",
    "Computation": "1 name string, 2 instructions *Instruction, 5 id int64, 6 root_id int64,"
    " 7 is_fusion_computation bool",
    "Instruction": "1 name string, 2 opcode string, 3 shape Shape, 7 metadata Metadata,"
    " 8 literal Literal, 9 parameter_number int64, 11 fusion_kind string, 13 tuple_index int64,"
    " 14 dimensions *int64, 17 slice_dimensions *Slice, 18 exponent_bits int32,"
    " 19 mantissa_bits int32, 20 dynamic_slice_sizes *int64, 21 padding_config Padding,"
    " 28 custom_call_target string, 35 id int64, 36 operand_ids *int64,"
    " 37 control_predecessor_ids *int64, 38 called_computation_ids *int64,"
    " 43 backend_config bytes, 63 comparison_direction string,"
    " 65 custom_call_has_side_effect bool, 68 frontend_attributes Attributes,"
    " 72 comparison_type string, 74 output_operand_aliasing *Aliasing,"
    " 77 custom_call_api_version int32, 91 result_accuracy bytes,"
    " 99 backend_config_payload Payload, 102 comparison_order string",
    "Metadata": "2 op_name string, 12 deduplicated_name string, 15 stack_frame_id int32",
    "Payload": "1 value bytes, 2 id int64",
    "Attributes": "1 map *Attribute",
    "Attribute": "1 key string, 2 value string",
    "Aliasing": "1 output_shape_index *int64, 2 operand_index int64, 3 operand_shape_index *int64",
    "Slice": "1 start int64, 2 limit int64, 3 stride int64",
    "Padding": "1 dimensions *PaddedAxis",
    "PaddedAxis": "1 low int64, 2 high int64, 3 interior int64",
    "Shape": "2 element_type int32, 3 dimensions *int64, 4 tuple_shapes *Shape, 5 layout Layout,"
    " 6 is_dynamic_dimension *bool",
    "Layout": "1 minor_to_major *int64, 6 tiles *bytes, 7 element_size_in_bits int64,"
    " 8 memory_space int64",
    # Floats are declared as integers of their width, which keeps the bits of a NaN.
    "Literal": "2 pred *bool, 3 u8 bytes, 4 s32 *int32, 5 s64 *int64, 6 u32 *uint32,"
    " 7 u64 *uint64, 8 f32 *fixed32, 9 f64 *fixed64, 11 f16 bytes, 13 bf16 bytes, 15 s8 bytes,"
    " 16 u16 bytes, 17 s16 bytes, 19 f8e5m2 bytes, 20 f8e4m3fn bytes",
}


def _message_classes() -> dict[str, Any]:
    # proto2 remembers whether a field was present, so a zero in one of XLA's `oneof`s survives.
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", package="hlo", syntax="proto2")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, field_name, kind in map(str.split, fields.split(",")):
            repeated, kind = kind.startswith("*"), kind.lstrip("*")
            field = message.field.add(name=field_name, number=int(number))
            field.label = field.LABEL_REPEATED if repeated else field.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".hlo.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
                if repeated and kind != "bytes":
                    field.options.packed = True
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"hlo.{name}"))
        for name in _SCHEMA
    }


_CLASSES = _message_classes()
Module = _CLASSES["Module"]
Computation = _CLASSES["Computation"]
Instruction = _CLASSES["Instruction"]
Shape = _CLASSES["Shape"]
