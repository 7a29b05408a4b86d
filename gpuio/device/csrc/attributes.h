/* Reads and writes the attributes of objects whose classes have `__slots__`, for the code that
 * every request runs.
 *
 * PyObject_GetAttr takes about 200 instructions to find a slot. So an `Attribute` remembers where
 * the last class that it saw keeps the slot, as the interpreter does for Python code. It remembers
 * a getter that is defined in C too. Any other kind of attribute works, at the usual cost.
 *
 * A class's own `__getattribute__` or `__setattr__` is not called for those two kinds, and a later
 * change to the class goes unnoticed. So use this only with classes that gpuio knows. */
#pragma once

#include "binding.h"

#include <string.h>
#include <structmember.h>

typedef struct {
    const char *text;
    PyObject *name;     /* This is made from `text` at the first use. */
    PyTypeObject *type; /* This is the last class seen, or NULL. */
    Py_ssize_t offset;  /* This is 0 if the attribute is no slot of that class. */
    PyObject *getter;   /* This is NULL unless the attribute is a getset descriptor of it. */
} Attribute;

/* Declares `attribute_x`, for the attribute "x". */
#define DECLARE_ATTRIBUTE(x) static Attribute attribute_##x = {.text = #x};

/* Return the offset of the slot that an attribute of a class stands for, or else 0. */
static inline Py_ssize_t offset_of_slot(PyTypeObject *type, PyObject *descriptor,
                                        const Attribute *attribute) {
    PyObject *owner = descriptor && Py_IS_TYPE(descriptor, &PyMemberDescr_Type)
                          ? PyObject_GetAttrString(descriptor, "__objclass__")
                          : NULL;
    PyErr_Clear();
    Py_ssize_t offset = 0;
    const PyMemberDef *member = owner && PyType_IsSubtype(type, (PyTypeObject *)owner)
                                    ? PyType_GetSlot((PyTypeObject *)owner, Py_tp_members)
                                    : NULL;
    for (; member && member->name; member++)
        if (member->type == T_OBJECT_EX && !member->flags && !strcmp(member->name, attribute->text))
            offset = member->offset;
    Py_XDECREF(owner);
    return offset;
}

/* Make an attribute remember a class. Return false with an exception set. */
static __attribute__((noinline, unused)) bool learn_class(Attribute *attribute,
                                                          PyTypeObject *type) {
    if (!attribute->name && !(attribute->name = PyUnicode_InternFromString(attribute->text)))
        return false;
    PyObject *descriptor = PyObject_GetAttr((PyObject *)type, attribute->name);
    const Py_ssize_t offset = offset_of_slot(type, descriptor, attribute);
    if (descriptor && !Py_IS_TYPE(descriptor, &PyGetSetDescr_Type)) Py_CLEAR(descriptor);
    PyObject *before = (PyObject *)attribute->type, *getter_before = attribute->getter;
    attribute->getter = descriptor;
    attribute->type = (PyTypeObject *)Py_NewRef((PyObject *)type);
    attribute->offset = offset;
    Py_XDECREF(getter_before);
    Py_XDECREF(before);
    return true;
}

/* Return an object's slot. Return NULL if it has no such slot, or with an exception set. */
static inline PyObject **find_slot(PyObject *object, Attribute *attribute) {
    if (!Py_IS_TYPE(object, attribute->type) && !learn_class(attribute, Py_TYPE(object)))
        return NULL;
    const bool is_known = Py_IS_TYPE(object, attribute->type) && attribute->offset;
    return is_known ? (PyObject **)((char *)object + attribute->offset) : NULL;
}

/* These two do what PyObject_GetAttr and PyObject_SetAttr do. */

static inline PyObject *get_attribute(PyObject *object, Attribute *attribute) {
    PyObject **slot = find_slot(object, attribute);
    if (slot && *slot) return Py_NewRef(*slot);
    if (attribute->getter && Py_IS_TYPE(object, attribute->type)) {
        static descrgetfunc get;
        if (!get) get = (descrgetfunc)PyType_GetSlot(&PyGetSetDescr_Type, Py_tp_descr_get);
        return get(attribute->getter, object, NULL);
    }
    return attribute->name ? PyObject_GetAttr(object, attribute->name) : NULL;
}

static inline int set_attribute(PyObject *object, Attribute *attribute, PyObject *value) {
    PyObject **slot = find_slot(object, attribute);
    if (!slot) return attribute->name ? PyObject_SetAttr(object, attribute->name, value) : -1;
    PyObject *before = *slot;
    *slot = Py_NewRef(value);
    Py_XDECREF(before);
    return 0;
}

/* Store an attribute that is an integer, modulo 2^64. Return false with an exception set. */
static inline bool get_integer(PyObject *object, Attribute *attribute, int64_t *integer) {
    PyObject *value = get_attribute(object, attribute);
    if (!value) return false;
    *integer = PyLong_AsUnsignedLongLongMask(value);
    Py_DECREF(value);
    return *integer != -1 || !PyErr_Occurred();
}
